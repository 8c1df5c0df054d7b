// gpuloader's CUDA source, built unchanged for the host. The includer defines `check_access(address, size, is_store)`.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>

namespace on_host {

struct alignas(16) ulonglong2 {  // Aligned as on a GPU, so that a misaligned wide access is reported.
  unsigned long long x, y;
};

struct alignas(8) float2 {
  float x, y;
};

// One grid runs at a time.
static struct {
  unsigned x, y;
} gridDim, blockIdx, threadIdx;

// A thread that reaches a barrier must stand still while the others catch up, so it needs a stack of its own.
// Switching stacks is slow, and most blocks have no barrier: those run as plain calls.
struct Fiber {
  ucontext_t context;
  void* paused[5];
  bool started, done;
  alignas(64) char stack[64 << 10];
};
static Fiber fibers[256];
static void* scheduler[5];
static std::function<void()> kernel;
static const void* illegal_address;
static bool failed;

// swapcontext makes a system call each time, and these do not. So a context only starts a fiber.
[[gnu::noipa, gnu::no_sanitize_address]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa, gnu::no_sanitize_address]] static void leave(void** from, void** to, ucontext_t* start) {
  if (!__builtin_setjmp(from)) start ? (void)setcontext(start) : jump(to);
}

static void __syncthreads() { leave(fibers[threadIdx.x].paused, scheduler, nullptr); }

static void run_thread() {
  for (fibers[threadIdx.x].started = true;; __syncthreads()) {  // One turn for each block.
    try {
      kernel();
    } catch (const void* at) {
      illegal_address = at, failed = true;
    }
    fibers[threadIdx.x].done = true;
  }
}

// Threads run backwards, so that one that writes past its share spoils what another has written.
static void run_block(unsigned threads, bool has_barriers) {
  if (!has_barriers) {
    for (threadIdx.x = threads; threadIdx.x--;) kernel();
    return;
  }
  for (unsigned thread = 0; thread < threads; thread++) {
    Fiber& fiber = fibers[thread];
    fiber.started = fiber.done, fiber.done = failed = false;  // One that a failure left midway starts anew.
    if (fiber.started) continue;
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack, fiber.context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&fiber.context, run_thread, 0);
  }
  for (unsigned waiting = threads; waiting;) {
    waiting = 0;
    for (threadIdx.x = threads; threadIdx.x--;) {
      Fiber& fiber = fibers[threadIdx.x];
      leave(scheduler, fiber.paused, fiber.started ? nullptr : &fiber.context);
      waiting += !fiber.done;
    }
    if (failed || (waiting && waiting != threads)) throw illegal_address;  // A barrier is for all threads or none.
  }
}

#undef __device__
#undef __global__
#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __ldg(at) (check_access(at, sizeof *(at), false), *(at))
#define __ldca(at) __ldg(at)
#define __stwb(at, value) (check_access(at, sizeof *(at), true), *(at) = (value))
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / std::sqrt(x))

#include "features.cu"
#include "filters.cu"
#include "frames.cu"
#include "gain.cu"
#include "gather.cu"
#include "mix.cu"
#include "resample.cu"
#include "whisper.cu"

union Args {
  GatherArgs gather;
  StageArgs stage;
};

// `has_barriers` is asked about each block.
struct Kernel {
  const char* name;
  void (*run)(const Args&);
  bool (*has_barriers)(const Args&);
};

static bool transposes(const Args& args) {
  const DeviceJob* job = args.gather.jobs;
  for (u32 block = blockIdx.x; block >= job->blocks;) block -= job++->blocks;
  return job->path == TRANSPOSED;
}

#define STAGE(name, barriers)                                            \
  {"gpuloader_" #name, [](const Args& a) { gpuloader_##name(a.stage); }, \
   []([[maybe_unused]] const Args& a) { return barriers; }}

static const Kernel kernels[] = {
    {"gpuloader_gather", [](const Args& a) { gpuloader_gather(a.gather); }, transposes},
    STAGE(features, a.stage.header.features.statistics >= OWN_STATISTICS),
    STAGE(filters, false),
    STAGE(frames, a.stage.header.recipe.emphasis == FRAME_EMPHASIS),
    STAGE(gain, entry_of<Scaled>(a.stage).level_is != FACTOR),
    STAGE(mix, true),
    STAGE(resample, false),
    STAGE(whisper, true),
};

static const Kernel* kernel_named(const char* name) {
  for (const Kernel& each : kernels)
    if (!strcmp(each.name, name)) return &each;
  return nullptr;
}

static void run_grid(const Kernel* chosen, const Args& args, unsigned x, unsigned y, unsigned threads) {
  kernel = [&] { chosen->run(args); };
  gridDim = {x, y};
  for (blockIdx.y = y; blockIdx.y--;)
    for (blockIdx.x = x; blockIdx.x--;) run_block(threads, chosen->has_barriers(args));
}

}  // namespace on_host

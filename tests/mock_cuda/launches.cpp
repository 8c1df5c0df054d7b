// Launches. gpuloader's kernels run on the host, with every access checked. No other kernel can run.
#include <algorithm>

#include "state.h"

// ---- gpuloader's kernels ----

static int running_on;
static Range recent[4];  // Those that were accessed last.
static unsigned oldest;

// An access must be aligned, and inside this device's memory or pinned memory.
static void check_access(const void* at, size_t size, bool is_store) {
  Range* found = std::find_if(recent, std::end(recent), [at](const Range& r) { return at >= r.begin && at < r.end; });
  if (found == std::end(recent)) {
    *(found = recent + oldest++ % std::size(recent)) = range_at(at) ? *range_at(at) : Range{};
    g.calls["kernel reads of pinned memory"].count += found->device == HOST && !is_store;
  }
  const Range& range = *found;
  const bool reachable = range.device == HOST || range.device == running_on;
  if ((const char*)at + size > range.end || (uintptr_t)at % size || !reachable) throw at;
}

#include "on_host.h"

static void run(const on_host::Args& args, const on_host::Kernel* kernel, unsigned x, unsigned y, unsigned threads, int device) try {
  running_on = device;
  std::fill(recent, std::end(recent), Range{});
  on_host::run_grid(kernel, args, x, y, threads);
} catch (const void*) {
  g.calls["illegal accesses"].count++;
  if (!g.calls["illegal accesses"].ignored)
    g.sticky = complain(cudaErrorIllegalAddress, "gpuloader's kernel made an illegal memory access");
}

// ---- Other kernels, which may be launched only while they are rehearsed or the mock is idle ----

static Error launch_other(const void* kernel, cudaStream_t stream) {
  const char* known = g.kernel_names[kernel];
  if (known && strstr(known, "spin_kernel")) {  // torch.cuda._sleep
    enqueue(stream, {nullptr, {}, true});
    return OK;
  }
  g.calls[kernel ? "launches by torch" : "launches by others"].count++;
  if (rehearsing || g.idle) return OK;
  return complain(cudaErrorNotSupported, std::string("cannot run ") + (known ? known : "this kernel; set MOCKCUDA_IDLE=1"));
}

static thread_local cudaStream_t configured_stream;

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* binary;
  return &binary;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

// Called as torch's libraries load, which may be before `g` is bound.
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  State::get().kernel_names[kernel] = name;
}

Error __cudaGetKernel(const void** out, const void* kernel) {
  *out = kernel;
  return OK;
}

Error __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return OK;
}

Error __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return OK;
}

Error __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  ENTER;
  return launch_other(kernel, stream);
}

Error cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  ENTER;
  return launch_other(kernel, stream);
}

Error cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  ENTER;
  return launch_other(kernel, config->stream);
}

Error cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void*, int, size_t, unsigned) {
  *out = 4;
  return OK;
}

Error cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->ptxVersion = out->binaryVersion = 90;
  return OK;
}

Error cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return OK; }

// ---- The driver. A module is the number of the device that it was loaded on. ----

struct Function {
  int device;
  std::string name;
};

Error cuModuleLoadData(intptr_t* out, const void*) {
  ENTER;
  *out = 1 + current_device;
  return OK;
}

Error cuModuleUnload() { return OK; }

Error cuModuleGetFunction(Function** out, intptr_t module, const char* name) {
  *out = new Function{int(module - 1), name};
  return OK;
}

Error cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyHostToDevice, stream);
}

Error cuLaunchKernel(const Function* function, unsigned x, unsigned y, unsigned, unsigned threads, unsigned,
                     unsigned, unsigned, cudaStream_t stream, void** parameters) {
  ENTER;
  const int device = function->device;
  if (device != current_device || device != resolve(stream)->device)
    return complain(cudaErrorInvalidResourceHandle, "kernel, context and stream are of different devices");
  if (!x || !y || y > 65535) return fail(cudaErrorInvalidValue);
  const on_host::Kernel* kernel = on_host::kernel_named(function->name.c_str());
  if (!kernel) return launch_other(nullptr, stream);
  if (g.idle) return OK;
  g.launches += std::to_string(device) + " " + std::to_string((uintptr_t)stream) + " " + std::to_string(x * y) + "\n";
  const auto args = *(const on_host::Args*)*parameters;
  enqueue(stream, {[=] { run(args, kernel, x, y, threads, device); }, {}, false});
  return OK;
}

}  // extern "C"

// A CUDA runtime, driver and NVML in one library, whose devices keep their memory on the host. See README.md.
// A function that is not defined here falls through to the real libcudart, which finds no driver and fails.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

using Error = cudaError_t;
constexpr Error OK = cudaSuccess;
constexpr int MOST_DEVICES = 2, HOST = -1;

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalid = false, ended = false;
};

struct CUevent_st {
  CUstream_st* stream;
  size_t mark;  // It is complete once its stream has done this much work.
  double milliseconds;
  std::shared_ptr<Capture> capture;  // The one that it was last recorded in.
};

struct Work {
  std::function<void()> run;
  CUevent_st after;
  bool slow;  // It finishes only when the host waits for it.
};

struct CUstream_st {
  int device;
  size_t done = 0;
  std::deque<Work> queue = {};
  std::shared_ptr<Capture> capture = {};
};

// An allocation on a device, or pinned memory if `device` is HOST.
struct Range {
  const char *begin, *end;
  int device;
};

struct Calls {
  long count;
  bool ignored;
};

struct State {
  State();
  static State& get();

  std::mutex lock;
  size_t lag, idle, device_mb, pinned_mb;  // The settings.
  int devices;
  std::map<std::string, Calls> calls;
  std::string launches;  // A line for each launch of gpuloader's kernels.
  std::map<const char*, Range> ranges;
  size_t used[1 + MOST_DEVICES] = {};  // Pinned bytes, then each device's.
  std::vector<cudaStream_t> streams;   // Each device's default stream comes first.
  std::unordered_map<const void*, const char*> kernel_names;
  bool context[MOST_DEVICES] = {}, started = false, forked = false;
  Error sticky = OK;
};

inline State& g = State::get();
inline thread_local int current_device;
inline thread_local bool rehearsing;  // While set, this thread's launches and copies are dropped.

Error fail(Error error);
Error complain(Error error, const std::string& message);

cudaStream_t resolve(cudaStream_t stream);
void enqueue(cudaStream_t stream, Work work);
Error finish(cudaStream_t stream);
void finish_device(int device);
Error refuse_if_unsafe(const char* call);
const Range* range_at(const void* address);
void illegal_access(const std::string& message);

// Begins every call that reaches a GPU: takes the lock, counts the call, and fails as CUDA would.
#define ENTER                                              \
  std::lock_guard<std::mutex> guard(g.lock);               \
  static Calls& calls = g.calls[__func__];                 \
  calls.count++;                                           \
  g.started = true;                                        \
  if (g.forked) return fail(cudaErrorInitializationError); \
  if (g.sticky) return fail(g.sticky);                     \
  if (calls.ignored) return OK

// Begins a call that CUDA holds "potentially unsafe" beside a capture.
#define ENTER_UNSAFE \
  ENTER;             \
  if (Error error = refuse_if_unsafe(__func__)) return error

// gpuloader's CUDA source, built unchanged for the host. The includer defines `check_access(address, size, is_store)`.
#pragma once
#include <cstring>

namespace on_host {

struct alignas(16) ulonglong2 {  // Aligned as on a GPU, so that a misaligned wide access is reported.
  unsigned long long x, y;
};
static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

#undef __device__
#undef __global__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __builtin_assume(condition) condition
#define __isGlobal(at) check_access(at, sizeof value, true)
#define __ldg(at) (check_access(at, sizeof *(at), false), *(at))

#include "gather.cu"

// Threads run backwards, so that one that writes past its share spoils what another has written.
static void run_grid(const Args& args, unsigned blocks, unsigned threads) {
  if (args.spilled) check_access(args.spilled, sizeof(i64), false);
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) gpuloader_gather(args);
}

}  // namespace on_host

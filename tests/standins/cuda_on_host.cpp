// Runs gather.cu, unchanged, on the host. Its threads never communicate, so they can take turns.
#include <cstring>

struct alignas(16) ulonglong2 {  // Aligned as on a GPU, so that UBSan reports a misaligned wide access.
  unsigned long long x, y;
};
static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

template <typename T>
static T __ldg(const T* at) {
  return *at;
}

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __builtin_assume(condition)

#include "gather.cu"

// Threads run backwards, so that one that writes past its share spoils what another has written.
extern "C" void launch(const void* packed, unsigned blocks, unsigned threads) {
  Args args;
  std::memcpy(&args, packed, sizeof args);
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) gather(args);
}

// gpuloader's CUDA kernel as a library for the host. The sanitizers check its accesses.
static void check_access(const void*, unsigned long, bool) {}

#include "../mock_cuda/on_host.h"

extern "C" void launch(const void* packed, unsigned blocks, unsigned threads) {
  on_host::Args args;
  std::memcpy(&args, packed, sizeof args);
  on_host::run_grid(args, blocks, threads);
}

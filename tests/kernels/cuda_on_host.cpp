// gpuloader's CUDA kernels as a library for the host, behind the driver's own calls. The sanitizers check their accesses.
static void check_access(const void*, unsigned long, bool) {}

#include "../mock_cuda/on_host.h"

extern "C" {

// A kernel is 1 for the gather, and 0 for the transform.
int launch(long kernel, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned, unsigned, void*,
           void** arguments, void**) {
  if (!x || !y || y > 65535) return 1;
  on_host::run_grid(*(const on_host::Args*)*arguments, kernel, x, y, threads);
  return 0;
}

int get_context(void** context) {
  *context = nullptr;
  return 0;
}
}

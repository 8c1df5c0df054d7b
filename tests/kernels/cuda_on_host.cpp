// gpuloader's CUDA kernels as a library for the host, behind the driver's own calls. The sanitizers check their
// accesses.
static void check_access(const void*, unsigned long, bool) {}

#include "../mock_cuda/on_host.h"

extern "C" {

const on_host::Kernel* kernel_named(const char* name) { return on_host::kernel_named(name); }

int upload(void* to, const void* from, size_t size, void*) {
  memcpy(to, from, size);
  return 0;
}

int launch(const on_host::Kernel* kernel, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned,
           unsigned, void*, void** arguments, void**) {
  if (!x || !y || y > 65535) return 1;
  on_host::run_grid(kernel, *(const on_host::Args*)*arguments, x, y, threads);
  return 0;
}

int get_context(void** context) {
  *context = nullptr;
  return 0;
}
}

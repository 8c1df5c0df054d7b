// Memory and copies. Fresh device memory starts with poison, and a forked child cannot see it.
#include <sys/mman.h>

#include "state.h"

constexpr size_t POISONED_BYTES = 32 << 20;

const Range* range_at(const void* address) {
  auto above = g.ranges.upper_bound((const char*)address);
  if (above == g.ranges.begin()) return nullptr;
  const Range& range = (--above)->second;
  return address < range.end ? &range : nullptr;
}

static Error claim(void* at, size_t size, int device) {
  if (g.used[1 + device] + size > (device == HOST ? g.pinned_mb : g.device_mb) << 20)
    return fail(cudaErrorMemoryAllocation);
  g.used[1 + device] += size;
  g.context[current_device] = true;
  g.ranges[(char*)at] = {(char*)at, (char*)at + size, device};
  return OK;
}

static Error allocate(void** out, size_t size, int device) {
  *out = nullptr;
  if (!size) return OK;
  void* at = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (at == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (Error error = claim(at, size, device)) {
    munmap(at, size);
    return error;
  }
  if (device != HOST) {
    madvise(at, size, MADV_DONTFORK);
    memset(at, 0xAB, std::min(size, POISONED_BYTES));
  }
  *out = at;
  return OK;
}

// Freeing waits for the device, as it does in CUDA. Unregistering does not.
static Error release(void* at, bool frees) {
  const auto found = g.ranges.find((char*)at);
  if (found == g.ranges.end()) return at ? fail(cudaErrorInvalidValue) : OK;
  const auto [begin, end, device] = found->second;
  if (frees) {
    finish_device(device == HOST ? current_device : device);
    munmap(at, end - begin);
  }
  g.used[1 + device] -= end - begin;
  g.ranges.erase(found);
  return OK;
}

static std::string kind_of(const Range* range) { return !range ? "pageable" : range->device == HOST ? "pinned" : "device"; }

static Error copy(void* to, const void* from, size_t size, cudaStream_t stream) {
  const Range *target = range_at(to), *source = range_at(from);
  const std::string route = kind_of(source) + " to " + kind_of(target);
  g.calls["copies " + route].count++;
  g.calls["bytes " + route].count += size;
  if ((target && (char*)to + size > target->end) || (source && (char*)from + size > source->end))
    return complain(cudaErrorInvalidValue, "a copy overruns its allocation");
  if (!target) {  // The host waits for a copy to pageable memory.
    if (Error error = finish(stream)) return error;
    memcpy(to, from, size);
  } else if (source) {
    enqueue(stream, {[=] { memmove(to, from, size); }, {}, false});
  } else if (g.idle) {
    memcpy(to, from, size);
  } else {  // The driver reads pageable memory at once.
    const auto write = [to, staged = std::string((char*)from, size)] { staged.copy((char*)to, staged.size()); };
    enqueue(stream, {write, {}, false});
  }
  return OK;
}

extern "C" {

Error cudaMalloc(void** out, size_t size) {
  ENTER;
  return allocate(out, size, current_device);
}

Error cudaFree(void* at) {
  ENTER;
  g.context[current_device] = true;
  return release(at, true);
}

Error cudaHostAlloc(void** out, size_t size, unsigned) {
  ENTER;
  return allocate(out, size, HOST);
}

Error cudaFreeHost(void* at) {
  ENTER;
  return release(at, true);
}

Error cudaHostRegister(void* at, size_t size, unsigned) {
  ENTER;
  return range_at(at) ? fail(cudaErrorHostMemoryAlreadyRegistered) : claim(at, size, HOST);
}

Error cudaHostUnregister(void* at) {
  ENTER;
  return release(at, false);
}

Error cudaMemGetInfo(size_t* available, size_t* total) {
  ENTER;
  g.context[current_device] = true;
  *total = g.device_mb << 20;
  *available = *total - g.used[1 + current_device];
  return OK;
}

Error cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  ENTER;
  return copy(to, from, size, stream);
}

Error cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  ENTER;
  if (Error error = copy(to, from, size, nullptr)) return error;
  return finish(nullptr);
}

Error cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  ENTER;
  enqueue(stream, {[=] { memset(to, value, size); }, {}, false});
  return OK;
}

Error cudaPointerGetAttributes(cudaPointerAttributes* out, const void* at) {
  ENTER;
  *out = {};
  if (const Range* range = range_at(at)) {
    const bool pinned = range->device == HOST;
    out->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = pinned ? 0 : range->device;
    out->devicePointer = (void*)at;
    out->hostPointer = pinned ? (void*)at : nullptr;
  }
  return OK;
}

}  // extern "C"

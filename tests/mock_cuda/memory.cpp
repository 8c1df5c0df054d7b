// Memory and copies. Fresh device memory starts with poison, and a forked child cannot see it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "state.h"

constexpr size_t POISONED_BYTES = 32 << 20;

// What cudaHostRegister was given, and in which process. munmap may be called at any time, so it has its own lock.
static auto& registered = *new std::map<const char*, const char*>;
static std::atomic<pid_t> registered_by;
static std::mutex registered_lock;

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
  if (resolve(stream)->capture) g.calls["captured copies " + route].count++;
  if (!target) {  // The host waits for a copy to pageable memory.
    if (Error error = finish(stream)) return error;
    memcpy(to, from, size);
  } else if (source) {
    const auto move = [=] {
      if (!range_at(to) || !range_at(from)) return illegal_access("a queued copy met memory that is no longer pinned");
      memmove(to, from, size);
    };
    enqueue(stream, {move, {}, false});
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
  ENTER_UNSAFE;
  return allocate(out, size, current_device);
}

Error cudaFree(void* at) {
  ENTER_UNSAFE;
  g.context[current_device] = true;
  return release(at, true);
}

Error cudaHostAlloc(void** out, size_t size, unsigned) {
  ENTER_UNSAFE;
  return allocate(out, size, HOST);
}

Error cudaFreeHost(void* at) {
  ENTER_UNSAFE;
  return release(at, true);
}

Error cudaHostRegister(void* at, size_t size, unsigned) {
  ENTER_UNSAFE;
  if (Error error = range_at(at) ? fail(cudaErrorHostMemoryAlreadyRegistered) : claim(at, size, HOST)) return error;
  std::lock_guard<std::mutex> also(registered_lock);
  registered[(char*)at] = (char*)at + size;
  registered_by = getpid();
  return OK;
}

Error cudaHostUnregister(void* at) {
  ENTER_UNSAFE;
  std::lock_guard<std::mutex> also(registered_lock);
  return registered.erase((char*)at) ? release(at, false) : fail(cudaErrorHostMemoryNotRegistered);
}

// CUDA would go on taking the address for pinned, whatever is mapped there next. At exit that does no harm.
int munmap(void* at, size_t size) {
  if (registered_by && registered_by == getpid()) {
    std::unique_lock<std::mutex> also(registered_lock);
    auto above = registered.lower_bound((char*)at + size);
    const bool overlaps = above != registered.begin() && (--above)->second > at;
    also.unlock();
    if (overlaps && ((int (*)())dlsym(RTLD_DEFAULT, "Py_IsInitialized"))()) {
      std::lock_guard<std::mutex> guard(g.lock);
      illegal_access("memory was unmapped while it was registered");
    }
  }
  return syscall(SYS_munmap, at, size);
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
  ENTER_UNSAFE;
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

// Settings, errors, forks, and what the Python side asks of the mock.
#include "state.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <utility>

static thread_local Error last_error;

static size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }

static int visible_devices() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return MOST_DEVICES;
  return *list ? std::min<int>(MOST_DEVICES, 1 + std::count(list, list + strlen(list), ',')) : 0;
}

State::State()
    : lag(setting("MOCKCUDA_LAG", 32)),
      idle(setting("MOCKCUDA_IDLE", 0)),
      device_mb(setting("MOCKCUDA_DEVICE_MB", 81079)),
      pinned_mb(setting("MOCKCUDA_PINNED_MB", 1 << 20)),
      devices(visible_devices()) {
  for (int device = 0; device < MOST_DEVICES; device++) streams.push_back(new CUstream_st{device});
  const auto in_child = [] {
    get().forked = get().started;
    get().lock.unlock();
  };
  pthread_atfork([] { get().lock.lock(); }, [] { get().lock.unlock(); }, in_child);
}

State& State::get() {
  static State* state = new State;  // Never destroyed, since torch calls in at exit.
  return *state;
}

Error fail(Error error) { return last_error = error; }

Error complain(Error error, const std::string& message) {
  fprintf(stderr, "mockcuda: %s\n", message.c_str());
  return fail(error);
}

void illegal_access(const std::string& message) {
  Calls& accesses = g.calls["illegal accesses"];
  accesses.count++;
  if (!accesses.ignored) g.sticky = complain(cudaErrorIllegalAddress, message);
}

extern "C" {

Error cudaGetLastError() { return std::exchange(last_error, g.sticky); }
Error cudaPeekAtLastError() { return last_error; }

// ---- For the mockcuda package ----

void mock_rehearse(int on) { rehearsing = on; }

void mock_finish(cudaStream_t stream, int device) {
  std::lock_guard<std::mutex> guard(g.lock);
  finish(stream ? stream : g.streams[device]);
}

// Returns the setting's old value.
size_t mock_set(const char* name, size_t value) {
  std::lock_guard<std::mutex> guard(g.lock);
  const std::map<std::string, size_t*> settings{{"lag", &g.lag}, {"device_mb", &g.device_mb}, {"pinned_mb", &g.pinned_mb}};
  return std::exchange(*settings.at(name), value);
}

void mock_ignore(const char* call, int ignored) {
  std::lock_guard<std::mutex> guard(g.lock);
  g.calls[call].ignored = ignored;
}

size_t mock_pinned_bytes() { return g.used[1 + HOST]; }

const char* mock_counts() {
  static thread_local std::string text;
  std::lock_guard<std::mutex> guard(g.lock);
  text.clear();
  for (const auto& [name, calls] : g.calls) text += name + "=" + std::to_string(calls.count) + "\n";
  return text.c_str();
}

// The launches since this was last called.
const char* mock_take_launches() {
  static thread_local std::string text;
  std::lock_guard<std::mutex> guard(g.lock);
  text = std::exchange(g.launches, "");
  return text.c_str();
}

// ---- In place of CuPy's own functions, which call the runtime that it links statically ----

int mock_getDevice(int) {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

int mock_getDeviceCount(int) { return g.devices; }

void* mock__ensure_context() {  // Returns None.
  static const auto build_value = (void* (*)(const char*))dlsym(RTLD_DEFAULT, "Py_BuildValue");
  return build_value("");
}

}  // extern "C"

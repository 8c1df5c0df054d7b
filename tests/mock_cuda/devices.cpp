// What the runtime, the driver and NVML say of the devices, which are described as H100s.
#include <dlfcn.h>

#include <climits>

#include "state.h"

constexpr int MULTIPROCESSORS = 132, SHARED_BYTES_PER_BLOCK = 49152;

static Error missing() { return complain(cudaErrorNotSupported, "a driver function is missing from the mock"); }

extern "C" {

Error cudaGetDeviceCount(int* out) {
  ENTER;
  *out = g.devices;
  return g.devices ? OK : fail(cudaErrorNoDevice);
}

Error cudaGetDevice(int* out) {
  ENTER;
  *out = current_device;
  return OK;
}

// Since CUDA 12, this makes the device's context.
Error cudaSetDevice(int device) {
  ENTER;
  if (device < 0 || device >= g.devices) return fail(cudaErrorInvalidDevice);
  current_device = device;
  g.context[device] = true;
  return OK;
}

Error cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  ENTER;
  *p = {};
  strcpy(p->name, "Mock H100");
  p->major = 9;
  p->pciBusID = device;
  p->totalGlobalMem = g.device_mb << 20;
  p->multiProcessorCount = MULTIPROCESSORS;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->maxGridSize[0] = INT_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = SHARED_BYTES_PER_BLOCK;
  p->sharedMemPerBlockOptin = 232448;
  p->sharedMemPerMultiprocessor = 233472;
  return OK;
}

Error cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int) {
  ENTER;
  static const std::map<int, int> known{
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMaxGridDimX, INT_MAX},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMultiProcessorCount, MULTIPROCESSORS},
      {cudaDevAttrMaxSharedMemoryPerBlock, SHARED_BYTES_PER_BLOCK},
  };
  if (!known.count(which)) return complain(cudaErrorInvalidValue, "unknown attribute " + std::to_string(which));
  *out = known.at(which);
  return OK;
}

Error cudaDeviceCanAccessPeer(int* out, int, int) {
  ENTER;
  *out = 0;
  return OK;
}

Error cudaDriverGetVersion(int* out) {
  *out = CUDART_VERSION;
  return OK;
}

Error cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                       cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *out = found ? found : (void*)missing;
  *status = cudaDriverEntryPointSuccess;
  return OK;
}

// ---- The driver. A context is the number of its device, from 1. ----

Error cuCtxGetCurrent(intptr_t* out) {
  *out = 1 + current_device;
  return OK;
}

Error cuCtxSetCurrent(intptr_t context) {
  current_device = int(context - 1);
  return OK;
}

Error cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = g.context[device];
  return OK;
}

Error cuGetErrorString(Error, const char** out) {
  *out = "an error in the mock driver";
  return OK;
}

Error cuGetErrorName(Error, const char** out) {
  *out = "CUDA_ERROR_MOCK";
  return OK;
}

Error cuLogsRegisterCallback() { return OK; }
Error cuLogsUnregisterCallback() { return OK; }

// ---- NVML ----

Error nvmlDeviceGetCount_v2(unsigned* out) {
  *out = MOST_DEVICES;
  return OK;
}

Error nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return OK;
}

Error nvmlSystemGetCudaDriverVersion_v2(int* out) { return cudaDriverGetVersion(out); }
Error nvmlInit() { return OK; }
Error nvmlInit_v2() { return OK; }
Error nvmlDeviceGetHandleByPciBusId_v2() { return OK; }
Error nvmlDeviceGetNvLinkRemoteDeviceType() { return OK; }
Error nvmlDeviceGetNvLinkRemotePciInfo_v2() { return OK; }

}  // extern "C"

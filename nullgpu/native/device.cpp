// The emulated devices: how many there are and what they claim to be (roughly an A100).
#include <dlfcn.h>
#include <driver_types.h>

#include <cstdio>
#include <cstring>

#include "nullgpu.h"

namespace nullgpu {
namespace {

constexpr size_t MEMORY_BYTES = size_t{16} << 30;

std::atomic<uint64_t> contexts{0};  // a bit for each device

cudaDeviceProp describe() {
  cudaDeviceProp device{};
  strcpy(device.name, "nullgpu (emulated)");
  device.major = 8;
  device.totalGlobalMem = MEMORY_BYTES;
  device.multiProcessorCount = 108;
  device.warpSize = 32;
  device.maxThreadsPerBlock = 1024;
  device.maxThreadsPerMultiProcessor = 2048;
  device.sharedMemPerBlock = 48 << 10;
  device.sharedMemPerBlockOptin = 163 << 10;
  device.sharedMemPerMultiprocessor = 164 << 10;
  device.regsPerBlock = device.regsPerMultiprocessor = 64 << 10;
  const int block[] = {1024, 1024, 64}, grid[] = {0x7fffffff, 0xffff, 0xffff};
  memcpy(device.maxThreadsDim, block, sizeof block);
  memcpy(device.maxGridSize, grid, sizeof grid);
  return device;
}

bool exists(int device) { return device >= 0 && device < settings.devices; }

template <class T, class V>
int answer(T* out, V value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

void make_context() { contexts |= uint64_t{1} << current_device; }

API void nullgpu_set_devices(int count) { settings.devices = count; }
API void nullgpu_set_values(int on) { settings.values = on; }
API void nullgpu_set_kernel_seconds(double seconds) { settings.kernel_seconds = seconds; }
API void nullgpu_set_grace_seconds(double seconds) { settings.grace_seconds = seconds; }

API int cudaGetDeviceCount(int* count) { return (*count = settings.devices) ? cudaSuccess : cudaErrorNoDevice; }
API int cudaGetDevice(int* device) { return answer(device, current_device); }
API int cudaSetDevice(int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  current_device = device;
  return make_context(), cudaSuccess;
}

API int cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return exists(device) ? answer(properties, describe()) : cudaErrorInvalidDevice;
}
API int cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties_v2(properties, device);
}

API int cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  static const cudaDeviceProp device = describe();
  switch (attribute) {
    case cudaDevAttrMaxGridDimX: return answer(value, device.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY: return answer(value, device.maxGridSize[1]);
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, device.maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, device.maxThreadsPerMultiProcessor);
    case cudaDevAttrMultiProcessorCount: return answer(value, device.multiProcessorCount);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, device.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, device.sharedMemPerBlockOptin);
    case cudaDevAttrWarpSize: return answer(value, device.warpSize);
    case cudaDevAttrComputeCapabilityMajor: return answer(value, device.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, device.minor);
    default: return fail("device attribute " + std::to_string(attribute) + " is not emulated");
  }
}

API int cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = MEMORY_BYTES); }
API int cudaDriverGetVersion(int* version) { return answer(version, 13000); }
API int cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

API int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

API int cudaProfilerStart() { return cudaSuccess; }
API int cudaProfilerStop() { return cudaSuccess; }

// PyTorch looks driver functions up in libcuda.so.1, which is this library's soname, or through the runtime.
API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  return status ? answer(status, !*function) : cudaSuccess;
}
API int cuCtxGetCurrent(void** context) { return answer(context, &settings); }
API int cuDeviceGet(int* device, int index) { return exists(index) ? answer(device, index) : cudaErrorInvalidDevice; }
// In a PCI domain where a real GPU is unlikely to be.
API int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return snprintf(id, size, "FFFF:%02X:00.0", device), cudaSuccess;
}
API int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, exists(device) && contexts >> device & 1);
}

}  // namespace nullgpu

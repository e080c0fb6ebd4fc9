// Kernel launches and cuBLAS calls. They compute nothing: they take time on a stream, and refuse to run unless
// Python is about to compute their values.
#include <cxxabi.h>
#include <driver_types.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "nullgpu.h"

namespace nullgpu {
namespace {

constexpr double CYCLES_PER_SECOND = 1e9;
constexpr int CUBLAS_NOT_SUPPORTED = 15;

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local std::vector<LaunchConfiguration> configurations;

auto& kernel_names = *new std::unordered_map<const void*, const char*>;
const void* sleep_kernel = nullptr;

struct BlasHandle {
  void* stream = nullptr;
  int math_mode = 0;
  int pointer_mode = 0;
};

std::string name_of(const void* kernel) {
  std::lock_guard<std::recursive_mutex> guard(state_lock());
  auto found = kernel_names.find(kernel);
  if (found == kernel_names.end()) return "(unnamed)";
  std::unique_ptr<char, void (*)(void*)> readable(abi::__cxa_demangle(found->second, nullptr, nullptr, nullptr), free);
  return std::string(readable ? readable.get() : found->second).substr(0, 300);
}

int launch(const void* kernel, void* stream) {
  if (!scope.active) return fail("cannot compute a kernel launched outside a PyTorch operator: " + name_of(kernel));
  enqueue(stream_of(stream), settings.kernel_seconds);
  return cudaSuccess;
}

int launch_blas(void* stream) { return launch(nullptr, stream) ? CUBLAS_NOT_SUPPORTED : 0; }

}  // namespace

API void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  std::lock_guard<std::recursive_mutex> guard(state_lock());
  kernel_names[kernel] = name;
  if (strstr(name, "spin_kernel")) sleep_kernel = kernel;  // torch.cuda._sleep
}

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return cudaSuccess;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  LaunchConfiguration top = configurations.back();
  configurations.pop_back();
  *grid = top.grid, *block = top.block, *shared_bytes = top.shared_bytes, *stream = top.stream;
  return cudaSuccess;
}

API int cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  if (kernel != sleep_kernel) return launch(kernel, stream);
  enqueue(stream_of(stream), *static_cast<int64_t*>(arguments[0]) / CYCLES_PER_SECOND);
  return cudaSuccess;
}

// CUDA 13's launch stubs go through these.
API int __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, cudaSuccess; }
API int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
API int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel) { return launch(kernel, config->stream); }

API int cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
API int cudaFuncSetAttribute() { return cudaSuccess; }
API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, cudaSuccess; }

// PyTorch compiles a few operators, such as prod, at run time and launches them through the driver.
API int cuModuleLoadData(void** module, const void*) { return *module = &settings, 0; }
API int cuModuleGetFunction(void** function, void* module, const char*) { return *function = module, 0; }
API int cuGetErrorString(int, const char** text) { return *text = "nullgpu cannot compute a generated kernel", 0; }
API int cuLaunchKernel(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream) {
  return launch(kernel, stream);
}

API int cublasCreate_v2(BlasHandle** handle) { return *handle = new BlasHandle, 0; }
API int cublasDestroy_v2(BlasHandle* handle) { return delete handle, 0; }
API int cublasSetStream_v2(BlasHandle* handle, void* stream) { return handle->stream = stream, 0; }
API int cublasSetWorkspace_v2() { return 0; }
API int cublasSetMathMode(BlasHandle* handle, int mode) { return handle->math_mode = mode, 0; }
API int cublasGetMathMode(BlasHandle* handle, int* mode) { return *mode = handle->math_mode, 0; }
API int cublasSetPointerMode_v2(BlasHandle* handle, int mode) { return handle->pointer_mode = mode, 0; }
API int cublasGetPointerMode_v2(BlasHandle* handle, int* mode) { return *mode = handle->pointer_mode, 0; }

#define BLAS_KERNEL(name) \
  API int name(BlasHandle* handle) { return launch_blas(handle->stream); }
#define BLAS_KERNEL_EACH_TYPE(name) BLAS_KERNEL(cublasS##name) BLAS_KERNEL(cublasD##name) BLAS_COMPLEX_KERNEL(name)
#define BLAS_COMPLEX_KERNEL(name) BLAS_KERNEL(cublasC##name) BLAS_KERNEL(cublasZ##name)
BLAS_KERNEL_EACH_TYPE(gemm_v2)
BLAS_KERNEL_EACH_TYPE(gemv_v2)
BLAS_KERNEL_EACH_TYPE(gemmStridedBatched)
// The rest of what PyTorch's own operators call: the real cuBLAS would crash on our handle.
BLAS_KERNEL_EACH_TYPE(trsm_v2)
BLAS_KERNEL_EACH_TYPE(trsmBatched)
BLAS_KERNEL_EACH_TYPE(getrfBatched)
BLAS_KERNEL_EACH_TYPE(getrsBatched)
BLAS_KERNEL_EACH_TYPE(geqrfBatched)
BLAS_KERNEL_EACH_TYPE(gelsBatched)
BLAS_COMPLEX_KERNEL(dotu_v2)
BLAS_COMPLEX_KERNEL(dotc_v2)
BLAS_KERNEL(cublasSdot_v2)
BLAS_KERNEL(cublasDdot_v2)
BLAS_KERNEL(cublasDotEx)
BLAS_KERNEL(cublasSgemmEx)
BLAS_KERNEL(cublasGemmEx)
BLAS_KERNEL(cublasGemmStridedBatchedEx)

API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
API int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                       size_t, void* stream) {
  return launch_blas(stream);
}

}  // namespace nullgpu

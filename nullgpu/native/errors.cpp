// Errors that the caller can handle, and the ones that end the process.
#include <driver_types.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "nullgpu.h"

namespace nullgpu {
namespace {
thread_local int last_error = cudaSuccess;
thread_local std::string last_message;
}  // namespace

int fail(const std::string& message) {
  last_message = "nullgpu: " + message;
  return last_error = cudaErrorNotSupported;
}

void die(const std::string& message) {
  fprintf(stderr, "nullgpu: fatal: %s\n", message.c_str());
  _exit(70);
}

void die_if_job_ended() {
  static const char* job = getenv("NULLGPU_JOB_PID");
  if (!job) return;
  // Not kill(pid, 0): a zombie has ended too. The state letter follows the bracketed name.
  std::string stat;
  std::getline(std::ifstream(std::string("/proc/") + job + "/stat"), stat);
  size_t name_end = stat.rfind(')');
  if (name_end == std::string::npos || stat[name_end + 2] == 'Z') die("the job ended while this process was waiting");
}

API int cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API int cudaPeekAtLastError() { return last_error; }

API const char* cudaGetErrorString(int error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotSupported: return last_message.c_str();
    default: return "nullgpu: this CUDA call is not emulated";
  }
}

}  // namespace nullgpu

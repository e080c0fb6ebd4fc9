// Stream capture, as far as its rules go: which calls spoil it. No graph is kept, so none can be replayed.
#include <driver_types.h>

#include <map>
#include <thread>
#include <utility>

#include "nullgpu.h"

namespace nullgpu {
namespace {

struct Capture {
  unsigned long long id;
  int mode;
  std::thread::id thread;
  bool spoiled = false;
};

using Guard = std::lock_guard<std::recursive_mutex>;
auto& captures = *new std::map<void*, Capture>;  // by the stream's handle
unsigned long long captures_begun = 0;
thread_local int thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) return true;
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

int refuse_during_capture(const char* call) {
  Guard guard(state_lock());
  bool refused = false;
  for (auto& [stream, capture] : captures)
    if (forbids_this_thread(capture)) refused = capture.spoiled = true;
  return refused ? fail(std::string(call) + " is not permitted while a stream is capturing") : cudaSuccess;
}

API int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }

API int cudaStreamBeginCapture(void* stream, int mode) {
  Guard guard(state_lock());
  captures[stream] = {++captures_begun, mode, std::this_thread::get_id()};
  return cudaSuccess;
}

API int cudaStreamEndCapture(void* stream, void** graph) {
  Guard guard(state_lock());
  auto ended = captures.extract(stream);
  if (!ended) return fail("the stream is not capturing");
  if (ended.mapped().spoiled) return fail("the capture was spoiled by an earlier call");
  return *graph = &captures, cudaSuccess;
}

// CUDA 13 dropped the suffix. Both versions start with these arguments, and PyTorch asks for the rest only in
// features that are not emulated.
API int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph) {
  Guard guard(state_lock());
  auto found = captures.find(stream);
  if (found == captures.end()) return *status = cudaStreamCaptureStatusNone, cudaSuccess;
  *status = cudaStreamCaptureStatusActive;
  if (id) *id = found->second.id;
  if (graph) *graph = &captures;
  return cudaSuccess;
}
API int cudaStreamGetCaptureInfo_v2(void* stream, int* status, unsigned long long* id, void** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}
API int cudaStreamIsCapturing(void* stream, int* status) { return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr); }

API int cudaGraphGetNodes(void*, void*, size_t* count) { return *count = 1, cudaSuccess; }  // 0 draws a warning
API int cudaGraphInstantiate(void** instance, void* graph) { return *instance = graph, cudaSuccess; }
API int cudaGraphInstantiateWithFlags(void** instance, void* graph) { return cudaGraphInstantiate(instance, graph); }
API int cudaGraphDestroy() { return cudaSuccess; }
API int cudaGraphExecDestroy() { return cudaSuccess; }
API int cudaGraphLaunch() { return fail("replaying a CUDA graph is not emulated"); }

}  // namespace nullgpu

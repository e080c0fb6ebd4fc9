// Streams, events and the host's waits for them.
#include <dlfcn.h>
#include <driver_types.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <thread>
#include <unordered_set>

#include "nullgpu.h"

namespace nullgpu {

Settings settings;
thread_local OperatorScope scope;
thread_local int current_device = 0;

namespace {

struct Event {
  Point point;
  long step = -1;  // when it was last recorded; -1 if never
};

// Never freed: PyTorch's threads and destructors call in while the process exits.
auto& default_streams = *new std::map<int, Stream*>;
auto& streams = *new std::unordered_set<Stream*>;
auto& events = *new std::unordered_set<Event*>;

std::atomic<long> current_step{0};
std::atomic<void (*)(const char* kind, long steps_old)> wait_observer{nullptr};

using Guard = std::lock_guard<std::recursive_mutex>;

Stream* new_stream(int priority) {
  make_context();
  Guard guard(state_lock());
  return *streams.insert(new Stream{current_device, priority, {}}).first;
}

void merge(Point& into, const Point& other) {
  into.done_at = std::max(into.done_at, other.done_at);
  auto& copies = into.copies;
  copies.insert(copies.end(), other.copies.begin(), other.copies.end());
  copies.erase(std::remove_if(copies.begin(), copies.end(), [](auto& copy) { return copy->delivered; }), copies.end());
  std::sort(copies.begin(), copies.end(), [](auto& a, auto& b) { return a->order < b->order; });
  copies.erase(std::unique(copies.begin(), copies.end()), copies.end());
}

// Waits for the work queued so far. The marker is a registered event so that finishing work early reaches it.
void wait_for(const Point& point, const char* kind, long steps_old) {
  Event marker{point};
  std::unique_lock<std::recursive_mutex> guard(state_lock());
  events.insert(&marker);
  guard.unlock();
  if (auto observer = wait_observer.load(); observer && kind) observer(kind, steps_old);
  guard.lock();
  for (double left; (left = marker.point.done_at - stream_time()) > 0 && !skip_ahead(left);) {
    guard.unlock();
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(left, 0.02)));
    if (left > 1) die_if_job_ended();
    guard.lock();
  }
  events.erase(&marker);
  deliver(marker.point);
  mark_downloads_awaited();
}

template <class Predicate>
void finish_now_if(Predicate chosen) {
  Guard guard(state_lock());
  double time = stream_time();
  auto finish = [&](Point& point) {
    if (chosen(point.done_at)) point.done_at = std::min(point.done_at, time);
  };
  for (Stream* stream : streams) finish(stream->tail);
  for (Event* event : events) finish(event->point);
}

// Where libtorch_python is mapped. dladdr would tell too, but it takes milliseconds to search PyTorch's symbols.
std::pair<uintptr_t, uintptr_t> find_python_bindings() {
  std::pair<uintptr_t, uintptr_t> range{0, 0};
  auto visit = [](dl_phdr_info* library, size_t, void* found) {
    if (!strstr(library->dlpi_name, "libtorch_python")) return 0;
    uintptr_t size = 0;
    for (auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
      size = std::max<uintptr_t>(size, segment->p_vaddr + segment->p_memsz);
    *static_cast<decltype(range)*>(found) = {library->dlpi_addr, library->dlpi_addr + size};
    return 1;
  };
  dl_iterate_phdr(visit, &range);
  return range;
}

// PyTorch's allocators and NCCL's watchdog query events too, and what they see tells the program nothing. Their
// calls come from deep in C++, and the program's almost straight from the Python bindings. A backtrace is slow, and
// benchmarks would count it as the job's time, so a thread that Python does not know is ruled out first.
bool asked_by_program() {
  static const auto python_thread = reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState"));
  if (!python_thread || !python_thread()) return false;
  static const auto bindings = find_python_bindings();
  void* callers[8];
  int depth = backtrace(callers, std::size(callers));
  return std::any_of(callers, callers + depth, [](void* caller) {
    auto address = reinterpret_cast<uintptr_t>(caller);
    return bindings.first <= address && address < bindings.second;
  });
}

int query(Point& point) {
  if (stream_time() < point.done_at) return cudaErrorNotReady;
  auto is_hidden = [](auto& copy) { return !copy->delivered; };
  if (std::any_of(point.copies.begin(), point.copies.end(), is_hidden) && asked_by_program()) deliver(point);
  return cudaSuccess;
}

}  // namespace

std::recursive_mutex& state_lock() {
  static std::recursive_mutex* lock = [] {
    // A forked data worker must not inherit the lock from a thread that it does not have.
    pthread_atfork([] { lock->lock(); }, [] { lock->unlock(); }, [] { lock = new std::recursive_mutex; });
    return new std::recursive_mutex;
  }();
  return *lock;
}

// The monotonic clock is the same in every process, so ranks can exchange times.
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

Stream* stream_of(void* handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return static_cast<Stream*>(handle);
  Guard guard(state_lock());
  Stream*& stream = default_streams[current_device];
  return stream ? stream : stream = new_stream(0);
}

double drained_at(Stream* stream) {
  Guard guard(state_lock());
  return std::max(stream->tail.done_at, stream_time());
}

void enqueue(Stream* stream, double seconds) {
  Guard guard(state_lock());
  run_work(stream, drained_at(stream), seconds);
}

void hold_until(Stream* stream, double time) {
  Guard guard(state_lock());
  stream->tail.done_at = std::max(stream->tail.done_at, time);
  scope.just_drained = nullptr;
}

void release_stuck_work() {
  finish_now_if([](double time) { return time == NEVER; });
}

void wait_for_stream(Stream* stream, const char* kind) {
  Point tail = (Guard(state_lock()), stream->tail);
  wait_for(tail, kind, 0);
}

void wait_for_device(const char* kind) {
  make_context();
  Point all;
  {
    Guard guard(state_lock());
    for (Stream* stream : streams)
      if (stream->device == current_device) merge(all, stream->tail);
  }
  wait_for(all, kind, 0);
}

API void nullgpu_observe_waits(void (*observer)(const char*, long)) { wait_observer = observer; }
API void nullgpu_next_step() { ++current_step; }
API int nullgpu_live_events() { return Guard(state_lock()), events.size(); }
API void nullgpu_finish_queued_work() {
  finish_now_if([](double time) { return time != NEVER; });
}

API int cudaDeviceSynchronize() {
  if (int error = refuse_during_capture(__func__)) return error;
  wait_for_device("device");
  return cudaSuccess;
}

API int cudaStreamCreateWithPriority(void** stream, unsigned, int priority) {
  *stream = new_stream(priority);
  return cudaSuccess;
}
API int cudaStreamCreateWithFlags(void** stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }
API int cudaStreamCreate(void** stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
API int cudaStreamDestroy(void*) { return cudaSuccess; }  // its queued work still counts for the device

API int cudaStreamGetPriority(void* stream, int* priority) {
  *priority = stream_of(stream)->priority;
  return cudaSuccess;
}

API int cudaStreamSynchronize(void* handle) {
  if (int error = refuse_during_capture(__func__)) return error;
  Stream* stream = stream_of(handle);
  // PyTorch follows a blocking copy with a synchronize. That is one wait, and the copy has reported it.
  bool reported = scope.just_drained == stream;
  scope.just_drained = nullptr;
  wait_for_stream(stream, reported ? nullptr : "stream");
  return cudaSuccess;
}

API int cudaStreamQuery(void* stream) {
  if (int error = refuse_during_capture(__func__)) return error;
  Guard guard(state_lock());
  return query(stream_of(stream)->tail);
}

API int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  Guard guard(state_lock());
  merge(stream_of(stream)->tail, event->point);
  return cudaSuccess;
}

API int cudaEventCreateWithFlags(Event** event, unsigned) {
  Guard guard(state_lock());
  events.insert(*event = new Event);
  return cudaSuccess;
}
API int cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }

API int cudaEventDestroy(Event* event) {
  Guard guard(state_lock());
  events.erase(event);
  delete event;
  return cudaSuccess;
}

API int cudaEventRecord(Event* event, void* handle) {
  Guard guard(state_lock());
  Stream* stream = stream_of(handle);
  merge(stream->tail, Point{stream_time(), {}});
  *event = Event{stream->tail, current_step};
  return cudaSuccess;
}
API int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }

API int cudaEventQuery(Event* event) {
  if (int error = refuse_during_capture(__func__)) return error;
  Guard guard(state_lock());
  return query(event->point);
}

API int cudaEventSynchronize(Event* event) {
  if (int error = refuse_during_capture(__func__)) return error;
  Event recorded = (Guard(state_lock()), *event);
  if (recorded.step >= 0) wait_for(recorded.point, "event", current_step - recorded.step);
  return cudaSuccess;
}

API int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  Guard guard(state_lock());
  if (start->step < 0 || end->step < 0) return cudaErrorInvalidResourceHandle;
  if (query(start->point) || query(end->point)) return cudaErrorNotReady;
  *milliseconds = (end->point.done_at - start->point.done_at) * 1e3;
  return cudaSuccess;
}

}  // namespace nullgpu

// What the parts of the library share. Device memory is host memory, kernels do nothing, and a stream is a clock.
#pragma once
#include <atomic>
#include <cstddef>
#include <limits>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

namespace nullgpu {

constexpr double NEVER = std::numeric_limits<double>::infinity();

// A device-to-host copy whose data the host has no right to see yet.
struct HiddenCopy {
  char* destination;
  std::vector<char> data;
  long order;
  bool delivered = false;  // or dropped
};

// A place in a stream's queue.
struct Point {
  double done_at = 0;
  std::vector<std::shared_ptr<HiddenCopy>> copies;  // those queued before it, oldest first
};

struct Stream {
  int device;
  int priority;
  Point tail;
};

struct Settings {
  std::atomic<int> devices{0};
  std::atomic<bool> values{true};
  std::atomic<double> kernel_seconds{0};
  std::atomic<double> grace_seconds{NEVER};
};

// This thread's place in an operator whose values Python computes.
struct OperatorScope {
  bool active = false;
  bool read_back = false;  // the operator's host code was given zeros in place of a device result
  Stream* just_drained = nullptr;
};

extern Settings settings;
extern thread_local OperatorScope scope;
extern thread_local int current_device;
std::recursive_mutex& state_lock();

// clock.cpp
double stream_time();
bool skip_ahead(double seconds);  // in place of sleeping, if the clock allows it
void run_work(Stream* stream, double start, double seconds);

// capture.cpp
int refuse_during_capture(const char* call);  // an error if a capture forbids this thread a query or a wait

// device.cpp
void make_context();  // on the current device, as the runtime does when a device is set or first used

// streams.cpp
double now();
Stream* stream_of(void* handle);
void enqueue(Stream* stream, double seconds);
double drained_at(Stream* stream);
void hold_until(Stream* stream, double time);
void release_stuck_work();
void wait_for_stream(Stream* stream, const char* kind);
void wait_for_device(const char* kind);

// memory.cpp
void deliver(Point& point);
void mark_downloads_awaited();  // those of the operator now running, which then need no hiding

// errors.cpp
int fail(const std::string& message);
[[noreturn]] void die(const std::string& message);
void die_if_job_ended();

}  // namespace nullgpu

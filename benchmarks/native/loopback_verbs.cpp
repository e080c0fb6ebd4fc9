// A libibverbs with one port, wired to itself inside the process. A write is a memcpy, until the link is broken.
#include <unistd.h>

#include <cstring>
#include <vector>

#include "verbs_abi.h"

namespace {

template <class T>
class Ring {
 public:
  bool empty() const { return pushed_ == popped_; }
  void push(const T& item) { items_[pushed_++ % CAPACITY] = item; }
  T pop() { return items_[popped_++ % CAPACITY]; }

 private:
  static constexpr size_t CAPACITY = 64;  // the driver has one send in flight
  T items_[CAPACITY];
  size_t pushed_ = 0, popped_ = 0;
};

}  // namespace

struct CompletionQueue {
  Context* context;
  char rest[120];
  Ring<Completion> finished;
};

struct QueuePair {
  QueuePairHead head;
  QueuePairRequest queues;
  QueuePair* peer;
  Ring<uint64_t> receives;
};

namespace {

std::vector<QueuePair*> queue_pairs;  // by number, from 1
bool link_is_broken = false;

int post_send(QueuePair* pair, SendRequest* request, SendRequest**) {
  for (; request; request = request->next) {
    if (link_is_broken) {  // an adapter reports a failed request whether or not it was signaled
      pair->queues.sends->finished.push({request->id, Completion::RETRIES_EXCEEDED, 0, 0, 0, 0, pair->head.number});
      continue;
    }
    uint32_t bytes = request->span_count ? request->spans->bytes : 0;
    if (bytes) memcpy(request->destination, request->spans->start, bytes);
    if (request->operation == SendRequest::WRITE_WITH_IMMEDIATE) {
      QueuePair* peer = pair->peer;
      peer->queues.receives->finished.push(
          {peer->receives.pop(), 0, Completion::RECEIVED_WRITE, 0, bytes, request->immediate, peer->head.number});
    }
    if (request->flags & SendRequest::SIGNALED)
      pair->queues.sends->finished.push({request->id, 0, Completion::WROTE, 0, bytes, 0, pair->head.number});
  }
  return 0;
}

int post_receive(QueuePair* pair, ReceiveRequest* request, ReceiveRequest**) {
  for (; request; request = request->next) pair->receives.push(request->id);
  return 0;
}

int poll(CompletionQueue* queue, int room, Completion* out) {
  int count = 0;
  for (; count < room && !queue->finished.empty(); count++) out[count] = queue->finished.pop();
  return count;
}

Device device{{}, "loopback0"};
Device* devices[] = {&device, nullptr};
Context context{&device, {}, poll, {}, post_send, post_receive};

}  // namespace

API void loopback_break_link() { link_is_broken = true; }

API Device** ibv_get_device_list(int* count) { return *count = 1, devices; }
API const char* ibv_get_device_name(Device* which) { return which->name; }
API Context* ibv_open_device(Device*) { return &context; }
API Context** ibv_alloc_pd(Context* owner) { return new Context*[2]{owner}; }
API CompletionQueue* ibv_create_cq(Context* owner) { return new CompletionQueue{owner}; }
API const char* ibv_event_type_str() { return "no event"; }

API int ibv_query_device(Context*, DeviceAttributes* out) { return *out = {{}, 64, {}, 1}, 0; }

API int ibv_query_port(Context*, uint8_t, PortAttributes* out) {
  *out = {PortAttributes::ACTIVE, PortAttributes::MTU_4096, PortAttributes::MTU_4096};
  out->lid = out->width = out->speed = 1;
  out->link_layer = PortAttributes::INFINIBAND;
  return 0;
}

API int ibv_query_gid(Context*, uint8_t, int, char* gid) { return memset(gid, 0, 16), 0; }

API int ibv_query_qp(QueuePair*, char* attributes, int, char* initial) {
  return memset(attributes, 0, 144), memset(initial, 0, 64), 0;
}

API MemoryRegion* ibv_reg_mr(void* domain, void* start, size_t bytes) {
  return new MemoryRegion{&context, domain, start, bytes, 0, 1, 1};
}

API QueuePair* ibv_create_qp(void*, QueuePairRequest* request) {
  return queue_pairs.emplace_back(new QueuePair{{&context, {}, uint32_t(queue_pairs.size() + 1)}, *request});
}

API int ibv_modify_qp(QueuePair* pair, QueuePairChange* change, int fields) {
  if (fields & QueuePairChange::SETS_PEER) pair->peer = queue_pairs.at(change->peer - 1);
  return 0;
}

// NCCL gives this call a thread of its own. This fabric has no events.
API int ibv_get_async_event() {
  while (true) pause();
}

// NCCL wants these to exist. What they would free lasts as long as the process.
#define SUCCEEDS(name) \
  API int name() { return 0; }
SUCCEEDS(ibv_fork_init)
SUCCEEDS(ibv_ack_async_event)
SUCCEEDS(ibv_free_device_list)
SUCCEEDS(ibv_close_device)
SUCCEEDS(ibv_dealloc_pd)
SUCCEEDS(ibv_dereg_mr)
SUCCEEDS(ibv_destroy_cq)
SUCCEEDS(ibv_destroy_qp)

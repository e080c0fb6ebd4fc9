// The inner loop, which runs two billion times: one message through NCCL's transport, checked on arrival.
#include "verbs_abi.h"

API void loopback_break_link();

// ib_connection.py fills this in, and declares the same fields.
struct Link {
  int (*send)(void* sender, void* data, int bytes, int tag, void* region, void** request);
  int (*receive)(void* receiver, int count, void** data, int* bytes, int* tags, void** regions, void** request);
  int (*test)(void* request, int* done, int* bytes);
  void *sender, *receiver, *outbox_region, *inbox_region;
  uint64_t outbox, inbox;
};

enum Outcome { DELIVERED, STALLED, FAILED };

namespace {

// The fabric is synchronous, so a call that can succeed does so at once. NCCL's proxy would retry for ever.
constexpr long PATIENCE = 20'000'000;

template <class Call, class Ready>
Outcome retry(Call call, Ready& ready) {
  for (long tries = 0; tries < PATIENCE; tries++) {
    if (call()) return FAILED;
    if (ready) return DELIVERED;
  }
  return STALLED;
}

Outcome deliver(Link& link) {
  void *receiving = nullptr, *sending = nullptr, *inbox = &link.inbox;
  int bytes = sizeof link.inbox, tag = 0, sent = 0, received = 0;
  link.outbox++;
  Outcome outcome = retry(
      [&] {
        return (!receiving && link.receive(link.receiver, 1, &inbox, &bytes, &tag, &link.inbox_region, &receiving)) ||
               link.send(link.sender, &link.outbox, bytes, tag, link.outbox_region, &sending);
      },
      sending);
  if (outcome != DELIVERED) return outcome;
  // A lost completion would be the loopback's fault, and must not pass for NCCL's stall.
  if (retry([&] { return link.test(sending, &sent, nullptr); }, sent)) return FAILED;
  if (retry([&] { return link.test(receiving, &received, nullptr); }, received)) return FAILED;
  return link.inbox == link.outbox ? DELIVERED : FAILED;
}

}  // namespace

// Breaks the link under one send, once the receiver has asked for it. Returns the first error from NCCL's transport.
API int send_as_the_link_breaks(Link* link) {
  void *receiving = nullptr, *sending = nullptr, *inbox = &link->inbox;
  int bytes = sizeof link->inbox, tag = 0, sent = 0;
  if (int error = link->receive(link->receiver, 1, &inbox, &bytes, &tag, &link->inbox_region, &receiving)) return error;
  loopback_break_link();
  if (int error = link->send(link->sender, &link->outbox, bytes, tag, link->outbox_region, &sending)) return error;
  return sending ? link->test(sending, &sent, nullptr) : 0;
}

// Afterwards `link->inbox` holds the number of messages that have ever arrived.
API int send_messages(Link* link, uint64_t count) {
  Outcome outcome = DELIVERED;
  while (count-- && outcome == DELIVERED) outcome = deliver(*link);
  return outcome;
}

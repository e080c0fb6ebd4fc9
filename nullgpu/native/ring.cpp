// Our model of a small broadcast in NCCL. It is passed from the root round the ring, and each rank leaves as soon as
// it has handed the data on. So a late GPU or a dead link holds up only the ranks after it.
#include <algorithm>
#include <cstring>

#include "communicator.h"

namespace nullgpu {
namespace {

std::atomic<bool> rings_on{false}, cut_injected{false};

Progress await(Communicator* comm, Meeting& meeting, uint64_t arrivals, int peer) {
  double since = now();
  return comm->wait([&] { return comm->poll(meeting, arrivals, since, peer); });
}

Progress receive(Communicator* comm, char* output, size_t bytes, double& ready_at) {
  if (comm->cut) return Progress::STUCK;
  Link& link = comm->link_from(comm->previous());
  Progress progress = await(comm, link.filled, comm->taken + 1, comm->previous());
  if (progress != Progress::MET) return progress;
  const Link::Slot& slot = link.slots[comm->taken++ % Link::SLOTS];
  if (slot.bytes != bytes) return nccl_fail(INVALID_USAGE, "the ranks broadcast different sizes"), Progress::FAILED;
  memcpy(output, slot.data, bytes);
  ready_at = std::max(ready_at, slot.stream_ready_at);
  comm->arrive(link.emptied, "Broadcast", ready_at);
  return progress;
}

Progress hand_on(Communicator* comm, const char* data, size_t bytes, double ready_at) {
  Link& link = comm->link_from(comm->rank);
  if (comm->handed_on >= Link::SLOTS) {
    Progress progress = await(comm, link.emptied, comm->handed_on + 1 - Link::SLOTS, comm->next());
    if (progress != Progress::MET) return progress;
  }
  Link::Slot& slot = link.slots[comm->handed_on++ % Link::SLOTS];
  slot.bytes = bytes, slot.stream_ready_at = ready_at;
  memcpy(slot.data, data, bytes);
  comm->arrive(link.filled, "Broadcast", ready_at);
  return Progress::MET;
}

}  // namespace

bool goes_round_the_ring(size_t bytes) { return rings_on && bytes && bytes <= Link::SLOT_BYTES; }

void take_injected_cut(Communicator* comm) { comm->cut |= cut_injected.exchange(false) && comm->size > 1; }

int ring_broadcast(const char* input, char* output, size_t bytes, int root, Communicator* comm, Stream* stream) {
  take_injected_cut(comm);
  Progress progress = take_injected_fault() || comm->stuck ? Progress::STUCK : Progress::MET;
  double ready_at = drained_at(stream);
  if (comm->rank == root) memmove(output, input, bytes);
  else if (progress == Progress::MET) progress = receive(comm, output, bytes, ready_at);
  if (progress == Progress::MET && comm->next() != root) progress = hand_on(comm, output, bytes, ready_at);
  int result = finish(comm, stream, progress, ready_at);
  if (comm->stuck) {  // this rank takes part in nothing more, so no peer's host should wait for it
    comm->wedge(comm->link_from(comm->rank).filled);
    comm->wedge(comm->link_from(comm->previous()).emptied);
    comm->wedge(comm->everyone());
  }
  return result;
}

API void nullgpu_use_rings() { rings_on = true; }
API void nullgpu_cut_next_ring() { cut_injected = true; }

}  // namespace nullgpu

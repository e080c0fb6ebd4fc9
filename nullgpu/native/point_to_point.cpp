// NCCL's send and receive. Those in one group advance together, as they do on a GPU, so their order cannot deadlock.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

#include "communicator.h"

namespace nullgpu {
namespace {

struct Transfer {
  bool sending;
  char* buffer;
  size_t count;
  int type;
  int peer;
  Communicator* comm;
  Stream* stream;
  double ready_at = drained_at(stream);
  Progress progress = Progress::WAITING;
  size_t offset = 0;
  double waiting_since = 0;  // 0 until this chunk has been offered

  Channel& channel() const { return sending ? comm->channel(comm->rank, peer) : comm->channel(peer, comm->rank); }

  // Moves as many chunks as the peer is ready for.
  void advance() {
    uint64_t& round = (sending ? comm->sends : comm->receives)[peer];
    size_t total = count * WIDTH[type];
    while (progress == Progress::WAITING) {
      size_t bytes = std::min(CHUNK_BYTES, total - offset);
      Parcel &sent = channel().sent[round % 2], &wanted = channel().wanted[round % 2];
      Parcel &mine = sending ? sent : wanted, &theirs = sending ? wanted : sent;
      if (!waiting_since) offer(mine, bytes);
      progress = comm->poll(channel().meeting, 2 * (round + 1), waiting_since, peer);
      if (progress != Progress::MET) return;
      ++round;
      if (strcmp(mine.call, theirs.call)) return void(progress = comm->mismatch(mine, theirs, peer));
      if (!sending) memcpy(buffer + offset, sent.data, bytes);
      ready_at = std::max(ready_at, theirs.stream_ready_at);
      waiting_since = 0;
      if ((offset += bytes) < total) progress = Progress::WAITING;
    }
  }

  void offer(Parcel& mine, size_t bytes) {
    snprintf(mine.call, sizeof mine.call, "SendRecv(bytes=%zu)", count * WIDTH[type]);
    mine.stream_ready_at = ready_at;
    if (sending) memcpy(mine.data, buffer + offset, bytes);
    comm->arrive(channel().meeting, mine.call, ready_at);
    waiting_since = now();
  }
};

thread_local int group_depth = 0;
thread_local std::vector<Transfer> grouped;

Progress advance_all(std::vector<Transfer>& transfers) {
  std::set<std::tuple<Communicator*, int, bool>> busy;  // a channel carries one transfer at a time, in order
  for (Transfer& transfer : transfers) {
    auto side = std::make_tuple(transfer.comm, transfer.peer, transfer.sending);
    if (transfer.progress != Progress::WAITING || busy.count(side)) continue;
    if (transfer.comm->stuck) transfer.progress = Progress::STUCK;
    transfer.advance();
    if (transfer.progress == Progress::FAILED) return Progress::FAILED;
    if (transfer.progress == Progress::STUCK) transfer.comm->stuck = true;
    if (transfer.progress == Progress::WAITING) busy.insert(side);
  }
  return busy.empty() ? Progress::MET : Progress::WAITING;
}

int run_group() {
  std::vector<Transfer> transfers = std::exchange(grouped, {});
  if (transfers.empty()) return SUCCESS;
  if (take_injected_fault())
    for (Transfer& transfer : transfers) transfer.comm->wedge(transfer.channel().meeting), transfer.comm->stuck = true;
  if (transfers[0].comm->wait([&] { return advance_all(transfers); }) == Progress::FAILED) return REMOTE_ERROR;
  for (Transfer& transfer : transfers) finish(transfer.comm, transfer.stream, transfer.progress, transfer.ready_at);
  return SUCCESS;
}

int submit(bool sending, char* buffer, size_t count, int type, int peer, Communicator* comm, void* stream) {
  if (type >= DATA_TYPES || peer < 0 || peer >= comm->size) return nccl_fail(INVALID_ARGUMENT, "bad data type or peer");
  grouped.push_back({sending, buffer, count, type, peer, comm, stream_of(stream)});
  return group_depth ? SUCCESS : run_group();
}

}  // namespace

API int ncclGroupStart() { return ++group_depth, SUCCESS; }
API int ncclGroupEnd() { return --group_depth ? SUCCESS : run_group(); }

API int ncclSend(char* buffer, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return submit(true, buffer, count, type, peer, comm, stream);
}

API int ncclRecv(char* buffer, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return submit(false, buffer, count, type, peer, comm, stream);
}

}  // namespace nullgpu

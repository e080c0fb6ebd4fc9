// NCCL's collectives. The values move at once, a chunk at a time, so the host waits here for its peers.
#include <algorithm>
#include <cstdio>
#include <map>

#include "reduce.h"

namespace nullgpu {
namespace {

// A factor for each pre-multiplied sum, in the bytes of its own type.
auto& scale_factors = *new std::map<int, uint64_t>;

struct Collective {
  const char* name;
  Communicator* comm;
  void* stream;
  size_t count;  // elements that each rank receives from each peer
  int type;
  int root = -1;
  int reduction = -1;
  size_t parts = 1;  // pieces of `count` elements in each rank's input

  size_t width() const { return WIDTH[type]; }

  // `take(offset, bytes, round)` reads the peers' parcels for one chunk of the output.
  template <class Take>
  int run(const char* input, Take take) const {
    if (type >= DATA_TYPES) return nccl_fail(INVALID_ARGUMENT, "data type " + std::to_string(type) + " is not emulated");
    if (!count) return SUCCESS;
    Stream* queue = stream_of(stream);
    take_injected_cut(comm);
    if (take_injected_fault() || comm->cut) comm->wedge(comm->everyone()), comm->stuck = true;
    Progress progress = comm->stuck ? Progress::STUCK : Progress::MET;
    double ready_at = drained_at(queue);
    size_t total = moves_values(count, type) ? count * width() : 0, step = CHUNK_BYTES / parts / 8 * 8;
    for (size_t offset = 0; progress == Progress::MET && (!offset || offset < total); offset += step) {
      size_t bytes = std::min(step, total - offset);
      uint64_t round = comm->rounds++;
      Parcel& mine = comm->parcel(comm->rank, round);
      for (size_t part = 0; input && part < parts; part++) memcpy(mine.data + part * bytes, input + part * total + offset, bytes);
      if (reduction >= FIRST_SCALED_SUM) scale(mine.data, parts * bytes / width());
      progress = meet(mine, round, ready_at);
      if (progress == Progress::MET) take(offset, bytes, round);
    }
    return finish(comm, queue, progress, ready_at);
  }

  Progress meet(Parcel& mine, uint64_t round, double& ready_at) const {
    snprintf(mine.call, sizeof mine.call, "%s(count=%zu, type=%d, root=%d, op=%d)", name, count, type, root,
             std::min<int>(reduction, FIRST_SCALED_SUM));
    mine.stream_ready_at = ready_at;
    comm->arrive(comm->everyone(), mine.call, ready_at);
    double since = now();
    Progress progress = comm->wait([&] { return comm->poll(comm->everyone(), (round + 1) * comm->size, since, -1); });
    for (int peer = 0; progress == Progress::MET && peer < comm->size; peer++) {
      const Parcel& theirs = comm->parcel(peer, round);
      if (strcmp(mine.call, theirs.call)) return comm->mismatch(mine, theirs, peer);
      ready_at = std::max(ready_at, theirs.stream_ready_at);
    }
    return progress;
  }

  void scale(char* data, size_t elements) const {
    std::lock_guard<std::recursive_mutex> guard(state_lock());
    with_element(type, [&](auto element) { element.scale(data, elements, &scale_factors[reduction]); });
  }

  int reduce(const char* input, char* output) const {
    return run(input, [&](size_t offset, size_t bytes, uint64_t round) {
      if (root >= 0 && root != comm->rank) return;
      std::vector<const char*> inputs;
      for (int peer = 0; peer < comm->size; peer++) inputs.push_back(share_from(peer, bytes, round));
      with_element(type, [&](auto element) { element.reduce(output + offset, inputs, bytes / width(), reduction); });
    });
  }

  int gather(const char* input, char* output) const {
    return run(input, [&](size_t offset, size_t bytes, uint64_t round) {
      if (root >= 0 && root != comm->rank) return;
      for (int peer = 0; peer < comm->size; peer++)
        memcpy(output + peer * count * width() + offset, share_from(peer, bytes, round), bytes);
    });
  }

  const char* share_from(int peer, size_t bytes, uint64_t round) const {
    return comm->parcel(peer, round).data + (parts > 1 ? comm->rank * bytes : 0);
  }
};

}  // namespace

API int ncclAllReduce(const char* in, char* out, size_t count, int type, int op, Communicator* comm, void* stream) {
  return Collective{"AllReduce", comm, stream, count, type, -1, op}.reduce(in, out);
}

API int ncclReduce(const char* in, char* out, size_t count, int type, int op, int root, Communicator* comm, void* stream) {
  return Collective{"Reduce", comm, stream, count, type, root, op}.reduce(in, out);
}

API int ncclReduceScatter(const char* in, char* out, size_t count, int type, int op, Communicator* comm, void* stream) {
  return Collective{"ReduceScatter", comm, stream, count, type, -1, op, size_t(comm->size)}.reduce(in, out);
}

API int ncclAllGather(const char* in, char* out, size_t count, int type, Communicator* comm, void* stream) {
  return Collective{"AllGather", comm, stream, count, type}.gather(in, out);
}

API int ncclGather(const char* in, char* out, size_t count, int type, int root, Communicator* comm, void* stream) {
  return Collective{"Gather", comm, stream, count, type, root}.gather(in, out);
}

API int ncclAlltoAll(const char* in, char* out, size_t count, int type, Communicator* comm, void* stream) {
  return Collective{"AlltoAll", comm, stream, count, type, -1, -1, size_t(comm->size)}.gather(in, out);
}

API int ncclBroadcast(const char* in, char* out, size_t count, int type, int root, Communicator* comm, void* stream) {
  if (type < DATA_TYPES && goes_round_the_ring(count * WIDTH[type]))
    return ring_broadcast(in, out, count * WIDTH[type], root, comm, stream_of(stream));
  return Collective{"Broadcast", comm, stream, count, type, root}.run(
      comm->rank == root ? in : nullptr,
      [&](size_t offset, size_t bytes, uint64_t round) { memcpy(out + offset, comm->parcel(root, round).data, bytes); });
}

API int ncclBcast(char* data, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

API int ncclRedOpCreatePreMulSum(int* op, const void* factor, int type, int, Communicator*) {
  if (type >= DATA_TYPES) return nccl_fail(INVALID_ARGUMENT, "data type " + std::to_string(type) + " is not emulated");
  std::lock_guard<std::recursive_mutex> guard(state_lock());
  *op = scale_factors.empty() ? FIRST_SCALED_SUM : scale_factors.rbegin()->first + 1;
  memcpy(&scale_factors[*op], factor, WIDTH[type]);
  return SUCCESS;
}

API int ncclRedOpDestroy(int op, Communicator*) {
  std::lock_guard<std::recursive_mutex> guard(state_lock());
  scale_factors.erase(op);
  return SUCCESS;
}

}  // namespace nullgpu

// An NCCL communicator: processes on one machine that meet in shared memory.
#pragma once
#include <cstdint>
#include <functional>

#include "nullgpu.h"

namespace nullgpu {

enum Result { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum DataType { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, DATA_TYPES };
constexpr size_t WIDTH[DATA_TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr size_t CHUNK_BYTES = 256 << 10;

// Where a fixed set of ranks wait for one another, again and again.
struct Meeting {
  static constexpr uint64_t GAVE_UP = uint64_t{1} << 63;  // a rank outwaited the grace period and went on
  static constexpr uint64_t WEDGED = uint64_t{1} << 62;   // a fault was injected
  std::atomic<uint64_t> arrivals;                         // ever, with the flags above
};

// What a rank brings to a meeting. Each has two, used in turn, so it can fill one while a slow peer reads the other.
struct Parcel {
  char call[96];
  double stream_ready_at;
  alignas(64) char data[CHUNK_BYTES];
};

// One direction of send and receive between two ranks.
struct Channel {
  Meeting meeting;
  Parcel sent[2], wanted[2];
};

// From one rank to the next in the ring. As in NCCL, the sender may be eight messages ahead of the receiver.
struct Link {
  static constexpr size_t SLOTS = 8, SLOT_BYTES = 4096;
  struct Slot {
    size_t bytes;
    double stream_ready_at;
    char data[SLOT_BYTES];
  };
  Meeting filled, emptied;  // only the sender arrives at the first, and only the receiver at the second
  Slot slots[SLOTS];
};

struct UniqueId {
  char path[128];
};

// What a rank brings to a split. Each has two, as with parcels.
struct Applicant {
  int color, key;
  UniqueId id;
};

enum class Progress { WAITING, MET, STUCK, FAILED };

class Communicator {
 public:
  static int open(Communicator** out, const char* path, int size, int rank);
  int split(Communicator** out, int color, int key);

  const int rank, size;
  std::atomic<bool> aborted{false};
  bool stuck = false;  // an operation never finished, so no later one will
  uint64_t rounds = 0;
  std::vector<uint64_t> sends, receives;  // rounds on each peer's channels
  bool cut = false;                       // the ring's link into this rank is dead
  uint64_t handed_on = 0, taken = 0;      // messages on this rank's two links

  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
  Link& link_from(int sender) const;
  Meeting& everyone() const;
  Parcel& parcel(int owner, uint64_t round) const;
  Channel& channel(int from, int to) const;

  void arrive(Meeting& meeting, const char* call, double stream_ready_at);
  void wedge(Meeting& meeting);
  // Never blocks. `peer` is the one rank expected, or -1 for all.
  Progress poll(Meeting& meeting, uint64_t arrivals_needed, double waiting_since, int peer);
  Progress mismatch(const Parcel& mine, const Parcel& theirs, int peer);
  // Calls `step` whenever a peer has moved, until it stops returning WAITING.
  Progress wait(const std::function<Progress()>& step);
  void close();

 private:
  struct Header;
  Communicator(int rank, int size, int descriptor, char* memory);
  Header& header() const;
  Applicant& applicant(int owner, uint64_t round) const;
  bool alive(int peer) const;
  void ring();

  int descriptor_;
  char* memory_;
  uint64_t splits_ = 0;
};

int nccl_fail(Result result, const std::string& message);
bool take_injected_fault();
// Ends an operation on its stream, and gives NCCL's result code.
int finish(Communicator* comm, Stream* stream, Progress progress, double ready_at);
bool is_float(int type);
bool moves_values(size_t count, int type);

// ring.cpp
bool goes_round_the_ring(size_t broadcast_bytes);
void take_injected_cut(Communicator* comm);
int ring_broadcast(const char* input, char* output, size_t bytes, int root, Communicator* comm, Stream* stream);

}  // namespace nullgpu

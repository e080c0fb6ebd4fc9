#include "communicator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstring>

namespace nullgpu {
namespace {

constexpr size_t HEADER_BYTES = 4096;
constexpr size_t LARGEST_SCALAR_TENSOR = 64;  // as in values.py
constexpr int NO_COLOR = -1;
constexpr double SLOW_SECONDS = 0.1;          // only a wait this long is worth the checks for dead processes

std::atomic<bool> fault_injected{false}, teardown_wedged{false};
std::atomic<int (*)()> network{nullptr};
char last_warning[1024];  // as in NCCL: one for the process, at a fixed address

size_t memory_bytes(size_t size) {
  return HEADER_BYTES + 2 * size * (sizeof(Parcel) + sizeof(Applicant)) + size * size * sizeof(Channel) +
         size * sizeof(Link);
}

// An unnamed file, which peers open through /proc, leaves nothing behind when a job is killed. Returns its descriptor.
int make_id(UniqueId* id) {
  int descriptor = memfd_create("nullgpu-communicator", MFD_CLOEXEC);
  *id = {};
  if (descriptor >= 0) snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), descriptor);
  return descriptor;
}

// Each rank locks one byte of the file. The kernel drops the lock when the process dies, reaped or not.
struct flock life_lock(int rank) {
  struct flock lock {};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return lock;
}

}  // namespace

struct Communicator::Header {
  std::atomic<uint32_t> bell;
  std::atomic<int> joined;
  std::atomic<uint64_t> applicants;
  Meeting everyone;
};

Communicator::Communicator(int rank, int size, int descriptor, char* memory)
    : rank(rank), size(size), sends(size), receives(size), descriptor_(descriptor), memory_(memory) {}

int Communicator::open(Communicator** out, const char* path, int size, int rank) {
  int creator, descriptor;
  if (sscanf(path, "/proc/%d/fd/%d", &creator, &descriptor) != 2) return nccl_fail(INVALID_ARGUMENT, "bad unique id");
  if (creator != getpid()) descriptor = ::open(path, O_RDWR | O_CLOEXEC);
  struct flock lock = life_lock(rank);
  void* memory = MAP_FAILED;
  if (descriptor >= 0 && !ftruncate(descriptor, memory_bytes(size)) && !fcntl(descriptor, F_SETLK, &lock))
    memory = mmap(nullptr, memory_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor, 0);
  if (memory == MAP_FAILED) return nccl_fail(SYSTEM_ERROR, std::string("cannot join the communicator: ") + strerror(errno));

  Communicator* comm = *out = new Communicator(rank, size, descriptor, static_cast<char*>(memory));
  ++comm->header().joined;
  comm->ring();
  comm->wait([&] { return comm->header().joined < size ? Progress::WAITING : Progress::MET; });
  return SUCCESS;
}

// The hosts meet, not the streams, so there is no grace period and a stuck communicator can still be split.
int Communicator::split(Communicator** out, int color, int key) {
  uint64_t round = splits_++;
  Applicant& mine = applicant(rank, round);
  mine.color = color, mine.key = key;
  int descriptor = make_id(&mine.id);
  if (descriptor < 0) return nccl_fail(SYSTEM_ERROR, strerror(errno));
  ++header().applicants;
  ring();
  wait([&] { return header().applicants < (round + 1) * size ? Progress::WAITING : Progress::MET; });

  std::vector<int> members;
  for (int peer = 0; peer < size; peer++)
    if (applicant(peer, round).color == color) members.push_back(peer);
  std::stable_sort(members.begin(), members.end(),
                   [&](int one, int other) { return applicant(one, round).key < applicant(other, round).key; });
  if (color == NO_COLOR || members[0] != rank) ::close(descriptor);
  if (color == NO_COLOR) return *out = nullptr, SUCCESS;
  int new_rank = std::find(members.begin(), members.end(), rank) - members.begin();
  return open(out, applicant(members[0], round).id.path, members.size(), new_rank);
}

Communicator::Header& Communicator::header() const { return *reinterpret_cast<Header*>(memory_); }
Meeting& Communicator::everyone() const { return header().everyone; }

Parcel& Communicator::parcel(int owner, uint64_t round) const {
  return reinterpret_cast<Parcel*>(memory_ + HEADER_BYTES)[2 * owner + round % 2];
}

Channel& Communicator::channel(int from, int to) const {
  return reinterpret_cast<Channel*>(&parcel(size, 0))[from * size + to];
}

Applicant& Communicator::applicant(int owner, uint64_t round) const {
  return reinterpret_cast<Applicant*>(&channel(size, 0))[2 * owner + round % 2];
}

Link& Communicator::link_from(int sender) const { return reinterpret_cast<Link*>(&applicant(size, 0))[sender]; }

bool Communicator::alive(int peer) const {
  struct flock lock = life_lock(peer);
  return peer == rank || fcntl(descriptor_, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

void Communicator::ring() {
  ++header().bell;
  syscall(SYS_futex, &header().bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Communicator::arrive(Meeting& meeting, const char* call, double stream_ready_at) {
  // This rank's GPU will never get here, so a peer that gave up on it was right to.
  if (stream_ready_at == NEVER && meeting.arrivals & Meeting::GAVE_UP) return;
  if (meeting.arrivals++ & Meeting::GAVE_UP)
    die("rank " + std::to_string(rank) + " reached " + call + " after a peer's grace period ran out. The peer has "
        "gone on without the values, so the job cannot continue. Raise --grace or leave it out.");
  ring();
}

void Communicator::wedge(Meeting& meeting) {
  meeting.arrivals |= Meeting::WEDGED;
  ring();
}

Progress Communicator::poll(Meeting& meeting, uint64_t arrivals_needed, double waiting_since, int peer) {
  constexpr uint64_t FLAGS = Meeting::GAVE_UP | Meeting::WEDGED;
  uint64_t seen = meeting.arrivals;
  if ((seen & ~FLAGS) >= arrivals_needed) return Progress::MET;
  if (seen & FLAGS) return Progress::STUCK;
  if (aborted) return nccl_fail(REMOTE_ERROR, "the communicator was aborted"), Progress::FAILED;
  double waited = now() - waiting_since, grace = settings.grace_seconds;
  if (waited > grace && meeting.arrivals.compare_exchange_strong(seen, seen | Meeting::GAVE_UP)) return ring(), Progress::STUCK;
  if (waited < SLOW_SECONDS || grace != NEVER) return Progress::WAITING;
  for (int other = 0; other < size; other++) {
    // A peer may have arrived and exited since `seen` was read.
    if ((peer >= 0 && other != peer) || alive(other) || meeting.arrivals != seen) continue;
    nccl_fail(REMOTE_ERROR, "rank " + std::to_string(other) + " of this communicator has exited");
    return Progress::FAILED;
  }
  return Progress::WAITING;
}

// NCCL would hang or corrupt data here. With a grace period the caller has asked for hangs.
Progress Communicator::mismatch(const Parcel& mine, const Parcel& theirs, int peer) {
  if (settings.grace_seconds != NEVER) return Progress::STUCK;
  nccl_fail(INVALID_USAGE, "rank " + std::to_string(rank) + " called " + mine.call + " but rank " +
                               std::to_string(peer) + " called " + theirs.call);
  return Progress::FAILED;
}

Progress Communicator::wait(const std::function<Progress()>& step) {
  for (double start = now();;) {
    uint32_t bell = header().bell;
    if (Progress progress = step(); progress != Progress::WAITING) return progress;
    timespec nap{0, 20'000'000};
    syscall(SYS_futex, &header().bell, FUTEX_WAIT, bell, &nap, nullptr, 0);
    if (now() - start > 10 * SLOW_SECONDS) die_if_job_ended();
  }
}

// The mapping stays: another thread may still be inside a call.
void Communicator::close() {
  if (aborted.exchange(true)) return;
  while (teardown_wedged) sleep(1), die_if_job_ended();
  ::close(descriptor_);
  if (stuck) release_stuck_work();  // as an abort ends NCCL's kernels
}

int nccl_fail(Result result, const std::string& message) {
  snprintf(last_warning, sizeof last_warning, "nullgpu: %s", message.c_str());
  return result;
}

bool take_injected_fault() {
  auto delivers = network.load();
  return fault_injected.exchange(false) || (delivers && !delivers());
}

bool is_float(int type) { return type >= FLOAT16; }
bool moves_values(size_t count, int type) { return settings.values || count <= LARGEST_SCALAR_TENSOR || !is_float(type); }

int finish(Communicator* comm, Stream* stream, Progress progress, double ready_at) {
  if (progress == Progress::FAILED) return REMOTE_ERROR;
  comm->stuck |= progress == Progress::STUCK || ready_at == NEVER;
  run_work(stream, comm->stuck ? NEVER : ready_at, settings.kernel_seconds);
  return SUCCESS;
}

API void nullgpu_wedge_next_collective() { fault_injected = true; }
API void nullgpu_wedge_teardown() { teardown_wedged = true; }
API void nullgpu_set_nccl_warning(const char* text) { snprintf(last_warning, sizeof last_warning, "%s", text); }
API void nullgpu_set_network(int (*delivers)()) { network = delivers; }

API int ncclGetUniqueId(UniqueId* id) { return make_id(id) < 0 ? nccl_fail(SYSTEM_ERROR, strerror(errno)) : SUCCESS; }

API int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  return Communicator::open(comm, id.path, size, rank);
}
API int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void*) {
  return Communicator::open(comm, id.path, size, rank);
}
API int ncclCommSplit(Communicator* comm, int color, int key, Communicator** out, void*) {
  return comm->split(out, color, key);
}
API int ncclCommInitAll() { return nccl_fail(INVALID_USAGE, "each rank needs a process of its own"); }
API int ncclCommAbort(Communicator* comm) { return comm->close(), SUCCESS; }
API int ncclCommDestroy(Communicator* comm) { return comm->close(), SUCCESS; }
API int ncclCommFinalize(Communicator*) { return SUCCESS; }
API int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS; }
API int ncclCommCount(Communicator* comm, int* size) { return *size = comm->size, SUCCESS; }
API int ncclCommUserRank(Communicator* comm, int* rank) { return *rank = comm->rank, SUCCESS; }
API const char* ncclGetLastError(Communicator*) { return last_warning; }

}  // namespace nullgpu

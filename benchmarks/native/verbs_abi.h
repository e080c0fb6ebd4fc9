// The fields of libibverbs' structures that NCCL's transport touches, each at its offset in the 64-bit ABI.
// Declaring them here spares the build rdma-core's headers.
#pragma once
#include <cstddef>
#include <cstdint>

#define API extern "C" __attribute__((visibility("default")))

struct Context;
struct CompletionQueue;
struct QueuePair;

struct Span {
  void* start;
  uint32_t bytes, key;
};

struct SendRequest {
  static constexpr int WRITE_WITH_IMMEDIATE = 1, SIGNALED = 2;
  uint64_t id;
  SendRequest* next;
  Span* spans;
  int span_count, operation, flags;
  uint32_t immediate;
  char* destination;
};
static_assert(offsetof(SendRequest, destination) == 40);

struct ReceiveRequest {
  uint64_t id;
  ReceiveRequest* next;
};

struct Completion {
  static constexpr int WROTE = 1, RECEIVED_WRITE = 129;
  static constexpr int RETRIES_EXCEEDED = 12;  // the status when the peer does not answer
  uint64_t id;
  int status, operation;
  uint32_t vendor_error, bytes, immediate, queue_pair;
  char rest[16];
};
static_assert(sizeof(Completion) == 48);

struct Device {
  char before[24], name[640];
};

struct Context {
  Device* device;
  char before_poll[88];
  int (*poll)(CompletionQueue*, int, Completion*);
  char before_post[104];
  int (*post_send)(QueuePair*, SendRequest*, SendRequest**);
  int (*post_receive)(QueuePair*, ReceiveRequest*, ReceiveRequest**);
  char rest[104];
};
static_assert(offsetof(Context, poll) == 96 && offsetof(Context, post_send) == 208 && sizeof(Context) == 328);

struct DeviceAttributes {
  char before_limit[108];
  int max_queue_pairs;
  char before_ports[115];
  uint8_t ports;
};
static_assert(offsetof(DeviceAttributes, ports) == 227);

struct PortAttributes {
  static constexpr int ACTIVE = 4, MTU_4096 = 5, INFINIBAND = 1;
  int state, max_mtu, mtu;
  char before_lid[22];
  uint16_t lid;
  char before_width[7];
  uint8_t width, speed, physical_state, link_layer;
};
static_assert(offsetof(PortAttributes, lid) == 34 && offsetof(PortAttributes, link_layer) == 46);

struct MemoryRegion {
  Context* context;
  void *domain, *start;
  size_t bytes;
  uint32_t handle, local_key, remote_key;
};
static_assert(offsetof(MemoryRegion, local_key) == 36);

struct QueuePairHead {
  Context* context;
  char before_number[44];
  uint32_t number;
  char rest[104];
};
static_assert(offsetof(QueuePairHead, number) == 52 && sizeof(QueuePairHead) == 160);

struct QueuePairRequest {
  void* user;
  CompletionQueue *sends, *receives;
};

struct QueuePairChange {
  static constexpr int SETS_PEER = 1 << 20;
  char before_peer[28];
  uint32_t peer;
};

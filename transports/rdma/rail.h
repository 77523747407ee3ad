// The interface between the RDMA van and its drivers. A rail is one port, and a path joins a rail
// to one of a peer's. The van's thread owns both. Each driver, verbs or fabric, is a shared object
// of its own. It calls nothing in the core, so it can miss no symbol when it is loaded.
//
// A rail promises no order at all: between packets, between writes, or between completions.
#pragma once

#include <optional>
#include <vector>

#include "transports/van.h"

namespace bps::rdma {

constexpr size_t kMaxRails = 32;

// Memory that is registered with one rail. It may outlive the rail.
class Region {
 public:
  virtual ~Region() = default;

  uint64_t key = 0;     // For the peer that writes here.
  uint64_t origin = 0;  // The peer's address of a byte = the byte's pointer - origin.
};

// Where a write goes in the peer's memory.
struct Target {
  uint64_t address;
  uint64_t key;
  uint32_t write_id;  // The peer's rail reports this when the write has landed.
};

// A packet for one of the peer's receives or, if it has a target, a remote write.
struct Post {
  Buffer data;
  const Region* region;
  std::optional<Target> target;
};

// A path must not outlive its rail.
class Path {
 public:
  virtual ~Path() = default;
  virtual std::string address() const = 0;  // Bytes for the other end's connect().
  virtual void connect(const std::string& peer) = 0;
  // The post leaves at the rail's next flush(), and is held until it completes.
  virtual void post(Post post) = 0;
  virtual bool idle() const = 0;  // Everything has completed.
};

struct RailInfo {
  std::string name;     // As the user knows it.
  std::string kind;     // Only rails of one kind can be paired.
  std::string network;  // Equal for rails that surely reach each other. May be empty.
  std::string detail;   // For the log.
  std::string advice;   // What to check when nothing gets through.
  int numa_node = -1;
  size_t max_receives = 0;
  bool ends_writes = false;         // No write lands once its path is destroyed.
  bool sends_unregistered = false;  // A post's region may be null.
};

// A rail's methods throw std::system_error if the device refuses, and std::runtime_error otherwise.
class Rail {
 public:
  class Events {
   public:
    virtual ~Events() = default;
    virtual void on_packet(const Buffer& packet) = 0;  // Valid only during the call.
    virtual void on_landed(uint32_t write_id) = 0;
    virtual void on_path_failed(uint64_t owner, const std::string& reason) = 0;
  };

  virtual ~Rail() = default;
  virtual std::unique_ptr<Region> register_memory(const Slab& slab, bool peers_write) = 0;
  virtual std::unique_ptr<Path> make_path(uint64_t owner) = 0;
  // The rail keeps the buffer, and posts it again whenever it has been used.
  virtual void add_receive(Buffer buffer, const Region& region) = 0;
  virtual void flush() = 0;               // Posts the receives, and then the sends.
  virtual bool poll(Events& events) = 0;  // True if anything completed.

  // Returns a descriptor that becomes readable at the first completion after arm(). If it is -1,
  // there is no such signal, and transfers advance only while both ends poll.
  virtual int wake_descriptor() const { return -1; }
  virtual void arm() {}
  virtual void on_wake() {}

  RailInfo info;
  uint64_t posts = 0;  // Packets and writes.
  uint64_t post_calls = 0;
  uint64_t completions = 0;  // Of posts, and of what arrived.
};

// What the van asks of a driver.
struct Request {
  DeviceOptions options;
  std::string address;  // This role's IP address.
  double timeout_seconds;
};

using Rails = std::vector<std::unique_ptr<Rail>>;

}  // namespace bps::rdma

// A driver's one export. It opens at least one rail, or throws.
extern "C" __attribute__((visibility("default"))) void bps_open_rails(
    const bps::rdma::Request& request, bps::rdma::Rails& rails);

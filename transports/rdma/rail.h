// The interface between the RDMA van and its drivers. A rail is one port, and a path joins a rail
// to one of a peer's. The van's thread owns both. Each driver, verbs or fabric, is a shared object
// of its own. It calls nothing in the core, so it can miss no symbol when it is loaded.
//
// A rail promises no order at all: between packets, between writes, or between completions.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "transports/van.h"

namespace bps::rdma {

constexpr size_t kMaxRails = 32;
constexpr size_t kPacketBytes = size_t{8} << 10;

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
  uint32_t write_id;    // The peer's rail reports this when the write has landed.
  uint32_t unused = 0;  // So that no byte of it travels uninitialised.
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
  std::string network;  // Its subnet. It is empty on a fabric that has none.
  std::string detail;   // For the log.
  std::string advice;   // What to check when nothing gets through.
  int numa_node = -1;
  double gbit_per_second = 0;  // 0 if the port does not say.
  bool locks_memory = true;    // Whether its registrations count against `ulimit -l`.
  // Once a path is destroyed, none of its posts is read, and no write lands through it.
  bool stops_with_path = false;
  // It is software: a post's region may be null, and a registration costs next to nothing. Such a
  // rail must stop with its paths.
  bool takes_any_memory = false;
};

struct Counts {
  uint64_t posts = 0;  // Packets and writes.
  uint64_t post_calls = 0;
  uint64_t completions = 0;  // Of posts, and of what arrived.
  // Posts that have outlived their paths. Their peers may be dead, so they may never complete.
  size_t stranded_packets = 0;
  size_t stranded_writes = 0;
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
    virtual void on_trouble(const std::string& warning) = 0;  // Of the whole port.
  };

  virtual ~Rail() = default;
  virtual std::unique_ptr<Region> register_memory(const Slab& slab, bool peers_write) = 0;
  // What a path `for_packets` is given must not wait behind the writes of other paths.
  virtual std::unique_ptr<Path> make_path(uint64_t owner, bool for_packets) = 0;
  // The rail keeps the buffer, and posts it again whenever it has been used.
  virtual void add_receive(Buffer buffer, const Region& region) = 0;
  virtual void flush() = 0;               // Posts the receives, and then the sends.
  virtual bool poll(Events& events) = 0;  // True if anything completed.

  // Returns descriptors of which one becomes readable at the first completion after arm(). With
  // none, transfers advance only while both ends poll.
  virtual std::vector<int> wake_descriptors() const { return {}; }
  virtual void arm() {}
  virtual void on_wake() {}

  RailInfo info;
  size_t max_receives = 0;
  Counts counts;
};

using Rails = std::vector<std::unique_ptr<Rail>>;

// What the van asks of a driver.
struct Request {
  DeviceOptions options;
  std::string address;  // This role's IP address.
  double timeout_seconds;
};

// A port that works, and is not open yet.
struct Offer {
  RailInfo info;
  std::function<std::unique_ptr<Rail>()> open;
};

struct Offers {
  std::vector<Offer> usable;
  std::vector<std::string> left_out;  // Each says why, as in "mlx5_2:1 is down".
};

}  // namespace bps::rdma

// A driver's one export. It offers at least one port, or throws.
extern "C" __attribute__((visibility("default"))) void bps_offer_rails(
    const bps::rdma::Request& request, bps::rdma::Offers& offers);

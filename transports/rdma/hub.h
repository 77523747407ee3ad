// What the links of one RDMA van share: the rails, the registered memory and the receive queues.
// The van's thread owns it.
#pragma once

#include "transports/rdma/arena.h"
#include "transports/rdma/pairing.h"
#include "transports/rdma/registry.h"

namespace bps::rdma {

constexpr size_t kPacketBytes = size_t{8} << 10;

class Hub {
 public:
  // Registered memory for one payload, which a peer has been told to write into.
  struct Landing {
    uint32_t link;
    size_t rail;
    Buffer buffer;
  };

  Hub(Rails rails, size_t memory_bytes);
  ~Hub();

  const Rails& rails() const { return rails_; }
  std::vector<Port> ports() const;
  // Whether transfers advance only while both ends poll.
  bool polled() const { return rails_[0]->wake_descriptor() < 0; }
  void locate_thread();            // Notes the NUMA node on which the calling thread runs.
  bool is_far(size_t rail) const;  // Whether the rail is on another NUMA node.
  // These count a path on a rail. Up to `packets` packets may be on their way here over it.
  void add_path(size_t rail, size_t packets);
  void remove_path(size_t rail, size_t packets);
  void flush();

  // These three return nothing while registered memory is short. Completions alone are enough to
  // free it.
  Buffer take_packet() { return packets_.take(kPacketBytes); }
  Buffer make_sendable(const Buffer& payload, Pool& pool);
  std::optional<Target> open_landing(uint32_t link, size_t rail, size_t size);

  const Region* region(const Buffer& buffer, size_t rail) const {
    return registry_.find(buffer, rail);
  }
  size_t bytes_expected(size_t rail) const { return loads_[rail].bytes_expected; }
  uint64_t bytes_granted(size_t rail) const { return loads_[rail].bytes_granted; }
  std::optional<Landing> close_landing(uint32_t write_id);
  // Sets aside a landing of a link that has ended. Its memory stays out of use while a late write
  // could reach it: until the write has landed or, on devices that can stop a write, until the
  // link's paths are gone.
  void quarantine(uint32_t write_id);
  void on_paths_gone(uint32_t write_id);
  // Returns a landed payload in memory that the receiver may keep. That is `wanted` if it is given,
  // else where it has landed if the arena can spare that, else the pool.
  Buffer hand_over(Buffer landed, Buffer wanted, Pool& pool);

  std::string statistics() const;

 private:
  struct Load {
    uint32_t paths = 0;
    size_t receives = 0;
    size_t receives_needed = 0;
    size_t bytes_expected = 0;
    uint64_t bytes_granted = 0;  // Since the start.
  };

  Arena make_arena(const Arena::Shape& shape, bool peers_write);
  void on_refused(const std::exception& error);
  void top_up(size_t rail);
  bool register_pool_slab(const Slab& slab);

  Rails rails_;
  Registry registry_;
  Arena receives_;
  Arena packets_;
  Arena inbound_;
  Arena staging_;
  size_t pool_allowance_;
  bool warned_ = false;

  std::vector<Load> loads_;
  std::unordered_map<uint32_t, Landing> landings_;
  std::unordered_map<uint32_t, Buffer> quarantined_;
  uint32_t next_write_id_ = 0;
  size_t bytes_expected_ = 0;
  int numa_node_ = -1;

  uint64_t chunks_sent_ = 0;
  uint64_t chunks_received_ = 0;
  uint64_t copies_ = 0;
};

}  // namespace bps::rdma

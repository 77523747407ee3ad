// What the links of one RDMA van share: the rails, the registered memory and the receive queues.
// The van's thread owns it.
#pragma once

#include <unordered_set>

#include "transports/rdma/landings.h"
#include "transports/rdma/pairing.h"
#include "transports/rdma/registry.h"

namespace bps::rdma {

class Hub final : Arena::Registrar {
 public:
  Hub(Rails rails, Pool& pool, size_t memory_bytes);
  ~Hub() override;

  const Rails& rails() const { return rails_; }
  // All rails of a van come from one provider, so what the first one can do, all can.
  const RailInfo& traits() const { return rails_[0]->info; }
  std::vector<Port> ports() const;
  // Whether transfers advance only while both ends poll.
  bool polled() const { return polled_; }
  // Registers now what the rails' rates will call for, so that no sum has to wait for that. The van
  // may lock `lockable` bytes for each rail. Only what its own memory leaves of that is for
  // tensors.
  void prepare(size_t lockable);

  // These count a path on a rail. Up to `packets` packets may be on their way here over it.
  void add_path(size_t rail, size_t packets);
  void remove_path(size_t rail, size_t packets);
  // These two leave out the rails that have never had a path.
  void flush();
  bool poll(Rail::Events& events);

  // These two return nothing while registered memory is short. Completions alone are enough to free
  // it.
  Buffer take_packet() { return packets_.take(kPacketBytes); }
  Buffer make_sendable(const Buffer& payload);
  Buffer share(Buffer payload);  // As in Van.
  const Region* region(const Buffer& buffer, size_t rail) const {
    return registry_.find(buffer, rail);
  }

  Landings& landings() { return landings_; }
  // Whether a peer can write straight into this memory of the receiver's.
  bool can_land_in(const Buffer& wanted);
  // `landing` has a buffer from landings(), or one that has passed can_land_in().
  Target open_landing(Landing landing, size_t rail);
  // Returns a landed payload in memory that the receiver may keep. That is `wanted` if it is given,
  // else where it has landed if that can be spared, else the pool.
  Buffer hand_over(Buffer landed, Buffer wanted);

  std::string statistics() const;

  uint32_t links = 0;  // How many the van has. Each Stream counts itself here.

 private:
  struct Load {
    size_t receives = 0;
    size_t packets = 0;  // That may be on their way.
    bool has_had_path = false;
  };

  void add(const Slab& slab, bool peers_write) override;
  void remove(const Slab& slab) override { registry_.remove(slab); }
  void on_refused(const std::exception& error) override;
  void top_up(size_t rail);
  bool register_foreign(const Slab& slab);
  bool is_registered(const Buffer& buffer);

  Rails rails_;
  Pool& pool_;
  const bool polled_;
  Registry registry_;
  Arena receives_;
  Arena packets_;
  Landings landings_;
  Arena staging_;
  size_t memory_bytes_;
  size_t pool_allowance_;
  size_t tensor_allowance_ = 0;
  std::unordered_set<const Slab*> refused_;
  bool warned_ = false;

  std::vector<Load> loads_;
  std::vector<Rail*> rails_in_use_;

  uint64_t chunks_sent_ = 0;
  uint64_t chunks_received_ = 0;
  uint64_t copies_ = 0;
};

}  // namespace bps::rdma

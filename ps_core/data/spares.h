// Which spare servers are still there, as one lane knows it, and who stands in for the others.
//
// Lanes hear of a change at different moments, yet all pieces of a chunk must meet. So a chunk is
// for the server that had the seat in its plan's epoch, and never for a later one. If that server
// is lost, the chunk goes to a worker host that depends on nothing but the chunk.
#pragma once

#include "ps_core/data/topology.h"

namespace bps {

class Spares {
 public:
  explicit Spares(const Topology& topology)
      : topology_(topology), seats_(topology.sites().size()) {}

  uint16_t epoch() const { return epoch_; }

  void apply(const ServerChange& change) {
    seats_[topology_.site_of(change.seat)] = {change.kind == ServerChange::kLost,
                                              change.server.epoch};
    epoch_ = std::max(epoch_, change.server.epoch);
  }

  bool serves(uint32_t endpoint, uint16_t epoch) const {
    const Seat& seat = seats_[topology_.endpoints()[endpoint].site];
    return !seat.is_vacant && epoch >= seat.since;
  }

  uint32_t substitute(uint32_t stripe, uint64_t hash) const {
    return topology_.sites()[hash % topology_.hosts()].owner(stripe);
  }

 private:
  struct Seat {
    bool is_vacant = false;
    uint16_t since = 0;
  };

  const Topology& topology_;
  std::vector<Seat> seats_;  // By site.
  uint16_t epoch_ = 0;
};

}  // namespace bps

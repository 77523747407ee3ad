// The chunks of one planned operation that one lane of one rank takes part in, in their order.
//
// An operation consists of strands: stretches of bytes with the same senders and receivers. A sum
// or a broadcast is one. A gather has one from each rank, a reduce-scatter one to each, and an
// all-to-all one for each pair. Strands advance side by side, each at the pace of its length, so
// that all links are busy at once. Ranks that share two chunks put them in the same order.
#pragma once

#include "ps_core/data/header.h"
#include "ps_core/data/layout.h"
#include "ps_core/data/operation.h"

namespace bps {

// A chunk, as one rank sees it.
struct Leg {
  static constexpr size_t kNowhere = ~size_t{0};

  Header header;
  size_t size;
  size_t input;   // The offset of what it gives, or kNowhere.
  size_t output;  // The offset of what it gets, or kNowhere.
  size_t cost;    // In bytes of the window.
  uint32_t site;
  uint32_t relay;  // The endpoint of its host that takes its piece.
};

class Itinerary {
 public:
  Itinerary(const Topology& topology, const Endpoint& where, const Operation& operation,
            const Plan& plan);

  bool empty() const { return queue_.empty(); }
  const Leg& front() const { return strands_[queue_.front()].next; }
  void pop();
  size_t round_cost() const { return round_cost_; }  // Of one chunk for each link, on all lanes.

 private:
  static constexpr int32_t kAll = Block::kEverybody;

  struct Stretch {
    int32_t from;
    int32_t to;
    size_t bytes;
    size_t input;
    size_t output;
  };

  struct Strand {
    Stretch stretch;
    Layout layout;
    Route route;
    uint64_t id;
    int32_t hub;  // The rank whose own lanes carry it, or kAll.
    size_t index = 0;
    Leg next = {};
  };

  static std::vector<Stretch> stretches_of(const Operation& operation);
  void add_parcels(const Operation& operation, const Plan& plan);
  void add(Strand strand);
  void add(const Stretch& stretch, size_t total, const Plan& plan);
  Layout lay_out(const Stretch& stretch, bool lopsided, uint64_t id, const Plan& plan) const;
  size_t cost_of(size_t bytes, const Stretch& stretch) const;
  Route route_of(const Stretch& stretch) const;
  uint32_t host_of(int32_t rank) const { return topology_->site_of(static_cast<uint32_t>(rank)); }
  uint32_t stripe_for(const Strand& strand, uint64_t turn) const;
  bool seek(Strand& strand) const;  // To this lane's next chunk, if there is one.
  bool later(size_t a, size_t b) const;

  const Topology* topology_;
  Endpoint where_;
  Header header_;
  bool whole_job_;
  std::shared_ptr<const Group> present_;
  std::vector<Strand> strands_;
  std::vector<size_t> queue_;  // A heap of the strands that have chunks left.
  size_t alignment_ = Layout::kAlignment;
  double shrinkage_ = 1;  // What a chunk costs for each of its bytes.
  bool has_fixed_stripes_ = false;
  size_t round_cost_ = 0;
};

}  // namespace bps

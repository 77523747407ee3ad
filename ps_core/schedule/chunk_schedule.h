// A chunk schedule lists the chunks of one planned operation that one endpoint takes part in, in
// the order of sending.
//
// An operation consists of flows. A *flow* is a range of bytes with the same senders and receivers:
//
//   allreduce, broadcast   one flow
//   allgather              one flow from each rank
//   reduce-scatter         one flow to each rank
//   all-to-all             one flow for each pair of ranks
//
// The flows advance side by side, each in proportion to its length, so that all links are busy at
// once. Any two ranks put the chunks that they have in common into the same order.
//
// A schedule belongs to the I/O thread that sends its chunks.
#pragma once

#include "ps_core/ops/operation.h"
#include "ps_core/protocol/header.h"
#include "ps_core/schedule/layout.h"

namespace bps {

// A chunk, as one rank sees it.
struct ScheduledChunk {
  static constexpr size_t kNoOffset = ~size_t{0};

  Header header;
  size_t size;
  size_t input;    // The offset in the rank's input, or kNoOffset if the rank sends no bytes.
  size_t output;   // The offset in the rank's output, or kNoOffset if the rank receives none.
  size_t cost;     // How many bytes of the window the chunk takes.
  uint32_t site;   // Where the chunk is summed.
  uint32_t relay;  // The endpoint on the rank's host that takes the rank's piece.
};

class ChunkSchedule {
 public:
  ChunkSchedule(const Topology& topology, const Endpoint& where, const Operation& operation,
                const Plan& plan);

  bool empty() const { return queue_.empty(); }
  const ScheduledChunk& front() const { return flows_[queue_.front()].next; }
  void pop();
  // The cost of one round of every flow, over all I/O threads of this rank together.
  size_t round_cost() const { return round_cost_; }

 private:
  static constexpr int32_t kAll = Block::kEverybody;

  // A flow's ends and bytes.
  struct Range {
    int32_t from;  // A rank, or kAll.
    int32_t to;    // The same.
    size_t bytes;
    size_t input;  // These two are as in ScheduledChunk.
    size_t output;

    bool is_pair() const { return from != kAll && to != kAll; }
    // The one sender, or else the one receiver, or else kAll.
    int32_t single_end() const { return from != kAll ? from : to; }
  };

  struct Flow {
    Range range;
    Layout layout;
    Route route;
    uint64_t id;
    int32_t carrier;   // The rank whose own stripes carry the flow, or kAll.
    size_t index = 0;  // Of `next` in the layout.
    ScheduledChunk next = {};
  };

  static std::vector<Range> ranges_of(const Operation& operation);
  void add_plain_flow(const Range& range, size_t total_bytes, const Plan& plan);
  void add_encoded_flow(const Operation& operation, const Plan& plan);
  void add_flow(Flow flow);
  Layout lay_out(const Range& range, bool is_oversized, uint64_t id, const Plan& plan) const;
  size_t cost_of(size_t bytes, const Range& range) const;
  Route route_of(const Range& range) const;
  uint32_t host_of(int32_t rank) const { return topology_->site_of(static_cast<uint32_t>(rank)); }
  uint32_t stripe_for(const Flow& flow, uint64_t selector) const;
  // Moves the flow on to its next chunk for this I/O thread. Returns false if there is none.
  bool seek(Flow& flow) const;
  // Whether the next chunk of flows_[a] comes after that of flows_[b].
  bool is_later(size_t a, size_t b) const;

  const Topology* topology_;
  Endpoint where_;
  Header header_;  // The fields that all chunks have in common.
  bool whole_job_;
  std::shared_ptr<const Group> present_;  // The group, less the ranks that have called join().
  std::vector<Flow> flows_;
  std::vector<size_t> queue_;  // A heap of indices of the flows that have chunks left.
  size_t alignment_ = Layout::kAlignment;
  double cost_per_byte_ = 1;  // Below 1 for compressed chunks.
  bool has_fixed_stripes_ = false;
  size_t round_cost_ = 0;
};

}  // namespace bps

// The gradients that the ranks have offered for one table, and their votes to apply them.
//
// A rank's offer replaces its last one, unless the rank has *voted* for a step with that. A vote
// may pass its offer on the way, and says how many rows each shard is to get. A shard takes the
// step once it has every rank's vote and rows. So the first shards can answer the next lookup while
// the last ones still receive. The ranks' rows are added in rank order, so the order in which they
// arrive changes no bit.
//
// A holder's thread owns it.
#pragma once

#include <map>
#include <optional>

#include "ps_core/tables/id_batch.h"
#include "ps_core/tables/messages.h"

namespace bps {

// A shard's gradient: one row for each id. A holder keeps one, to reuse its memory.
struct MergedGradient {
  IdNumbering numbering;
  std::vector<float> rows;
};

class Ballots {
 public:
  explicit Ballots(size_t width) : width_(width) {}

  // `payload` has `count` ids, and then their gradients.
  void offer(uint32_t rank, uint32_t number, size_t count, const Buffer& payload);
  void vote(uint32_t rank, uint32_t number, uint32_t step, const ShardSet& shards,
            const Vote& vote);
  // If the shard has all that it needs for this step, merges its gradient and returns its rule.
  // Ranks with staleness learn only later that their rules differ. Such a step has no gradient.
  std::optional<Rule> take(uint32_t shard, uint32_t step, MergedGradient& merged);
  ShardNorm measure(uint32_t shard, const Measure& measure, MergedGradient& merged) const;

 private:
  // Some rows of one message.
  struct Slice {
    Buffer ids;
    const std::byte* rows;  // `ids` keeps them alive.
  };
  // What one shard has of one offer.
  struct Offer {
    uint32_t number;
    std::vector<Slice> slices = {};
    size_t rows = 0;
    // These three come with the vote. `step` is zero until then.
    uint32_t step = 0;
    uint32_t expected_rows = 0;
    float scale = 1;
  };
  struct Tally {
    uint32_t voters = 0;
    Rule rule;
    bool is_split = false;                         // Whether the votes name different rules.
    std::array<uint32_t, kShards> whole_offers{};  // Those with a vote and all their rows.
    size_t open_offers = 0;                        // Of all shards that have yet to take the step.
  };
  using Terms = std::vector<std::pair<const Offer*, float>>;  // Each offer with its factor.

  Offer& offer_of(uint32_t shard, uint32_t rank, uint32_t number);
  void count_if_whole(uint32_t shard, const Offer& offer);
  size_t merge(const Terms& terms, MergedGradient& merged) const;  // Returns the offers' rows.

  size_t width_;
  std::array<std::map<uint32_t, std::vector<Offer>>, kShards> offers_;  // By shard, and by rank.
  std::map<uint32_t, Tally> tallies_;                                   // By step.
};

}  // namespace bps

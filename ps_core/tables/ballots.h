// The gradients that the ranks have offered for one table, and their votes to apply them.
//
// A rank's offer replaces its last one, until the rank *votes* for a step with it. A shard takes
// the step once every rank has voted. The ranks' rows are added in rank order, so the order in
// which they arrive changes no bit.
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
  // If all ranks have voted for this step of the shard, merges its gradient and returns its rule.
  std::optional<Rule> take(uint32_t shard, uint32_t step, MergedGradient& merged);
  ShardNorm measure(uint32_t shard, const Measure& measure, MergedGradient& merged) const;

 private:
  // Some of one rank's rows for one shard.
  struct Run {
    uint32_t offer;
    Buffer ids;
    const std::byte* rows;  // `ids` keeps them alive.
    uint32_t step = 0;      // Zero until the rank votes.
    float scale = 1;
  };
  struct Tally {
    Vote vote;
    std::array<uint32_t, kShards> counts{};
    uint32_t shards = 0;  // How many counts are not zero.
  };

  // Merges the runs for which `scale_of(rank, run)` has a value. Returns their number of rows.
  template <typename ScaleOf>
  size_t merge(uint32_t shard, ScaleOf scale_of, MergedGradient& merged) const;
  std::vector<Run>& runs_of(uint32_t shard, uint32_t rank, uint32_t offer);

  size_t width_;
  std::array<std::map<uint32_t, std::vector<Run>>, kShards> runs_;  // By shard, and by rank.
  std::map<uint32_t, Tally> tallies_;                               // By step.
};

}  // namespace bps

#include "ps_core/tables/ballots.h"

#include <algorithm>
#include <cmath>

namespace bps {

// Returns a rank's runs, less those of any earlier offer that it has not voted with.
std::vector<Ballots::Run>& Ballots::runs_of(uint32_t shard, uint32_t rank, uint32_t offer) {
  std::vector<Run>& runs = runs_[shard][rank];
  while (!runs.empty() && runs.back().step == 0 && runs.back().offer != offer) runs.pop_back();
  return runs;
}

void Ballots::offer(uint32_t rank, uint32_t number, size_t count, const Buffer& payload) {
  const auto shard_at = [&](size_t i) {
    return shard_of(load<int64_t>(payload.data() + i * sizeof(int64_t)));
  };
  const std::byte* rows = payload.data() + count * sizeof(int64_t);
  for (size_t first = 0, end = 0; first < count; first = end) {
    const uint32_t shard = shard_at(first);
    while (end < count && shard_at(end) == shard) ++end;
    runs_of(shard, rank, number)
        .push_back({number, payload.slice(first * sizeof(int64_t), (end - first) * sizeof(int64_t)),
                    rows + first * width_ * sizeof(float)});
  }
}

void Ballots::vote(uint32_t rank, uint32_t number, uint32_t step, const ShardSet& shards,
                   const Vote& vote) {
  Tally& tally = tallies_[step];
  tally.vote = vote;
  shards.for_each([&](uint32_t shard) {
    for (Run& run : runs_of(shard, rank, number)) {
      if (run.step != 0) continue;
      run.step = step;
      run.scale = vote.scale;
    }
    if (tally.counts[shard]++ == 0) ++tally.shards;
  });
}

template <typename ScaleOf>
size_t Ballots::merge(uint32_t shard, ScaleOf scale_of, MergedGradient& merged) const {
  size_t offered = 0;
  for (const auto& [rank, runs] : runs_[shard]) {
    for (const Run& run : runs) {
      if (scale_of(rank, run)) offered += run.ids.size() / sizeof(int64_t);
    }
  }
  merged.numbering.restart(offered);
  if (merged.rows.size() < offered * width_) merged.rows.resize(offered * width_);
  const size_t width = width_;
  for (const auto& [rank, runs] : runs_[shard]) {
    for (const Run& run : runs) {
      const std::optional<float> wanted = scale_of(rank, run);
      if (!wanted) continue;
      const float scale = *wanted;
      const std::byte* row = run.rows;
      for (size_t at = 0; at < run.ids.size(); at += sizeof(int64_t)) {
        const size_t known = merged.numbering.ids().size();
        const size_t number = merged.numbering.number_of(load<int64_t>(run.ids.data() + at));
        float* sum = &merged.rows[number * width];
        if (number == known) std::fill_n(sum, width, 0.0F);
#pragma omp simd
        for (size_t i = 0; i < width; ++i) sum[i] += scale * load<float>(row + i * sizeof(float));
        row += width * sizeof(float);
      }
    }
  }
  return offered;
}

std::optional<Rule> Ballots::take(uint32_t shard, uint32_t step, MergedGradient& merged) {
  const auto found = tallies_.find(step);
  if (found == tallies_.end()) return std::nullopt;
  Tally& tally = found->second;
  if (tally.counts[shard] < tally.vote.voters) return std::nullopt;
  const auto scale_of = [step](uint32_t /*rank*/, const Run& run) {
    return run.step == step ? std::optional(run.scale) : std::nullopt;
  };
  merge(shard, scale_of, merged);
  for (auto& [rank, runs] : runs_[shard]) {
    const auto is_applied = [step](const Run& run) { return run.step == step; };
    runs.erase(std::remove_if(runs.begin(), runs.end(), is_applied), runs.end());
  }
  const Rule rule = tally.vote.rule;
  tally.counts[shard] = 0;
  if (--tally.shards == 0) tallies_.erase(found);
  return rule;
}

ShardNorm Ballots::measure(uint32_t shard, const Measure& measure, MergedGradient& merged) const {
  const auto scale_of = [&](uint32_t rank, const Run& run) {
    const bool is_meant = rank < measure.offers.size() && run.offer == measure.offers[rank];
    return is_meant ? std::optional(measure.scales[rank]) : std::nullopt;
  };
  ShardNorm norm;
  norm.offered = merge(shard, scale_of, merged);
  for (size_t i = 0; i < merged.numbering.ids().size() * width_; ++i) {
    const double size = std::abs(double{merged.rows[i]});
    if (measure.order == 2) {
      norm.power += size * size;
    } else if (std::isfinite(measure.order)) {
      norm.power += std::pow(size, measure.order);
    } else if (size > norm.power || std::isnan(size)) {
      norm.power = size;
    }
  }
  return norm;
}

}  // namespace bps

#include "ps_core/tables/ballots.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "transports/erase_where.h"

namespace bps {

Ballots::Offer& Ballots::offer_of(uint32_t shard, uint32_t rank, uint32_t number) {
  std::vector<Offer>& offers = offers_[shard][rank];
  for (Offer& offer : offers) {
    if (offer.number == number) return offer;
  }
  return offers.emplace_back(Offer{number});
}

void Ballots::count_if_whole(uint32_t shard, const Offer& offer) {
  if (offer.step == 0 || offer.rows != offer.expected_rows) return;
  ++tallies_[offer.step].whole_offers[shard];
}

void Ballots::offer(uint32_t rank, uint32_t number, size_t count, const Buffer& payload) {
  const auto shard_at = [&](size_t i) {
    return shard_of(load<int64_t>(payload.data() + i * sizeof(int64_t)));
  };
  const std::byte* rows = payload.data() + count * sizeof(int64_t);
  for (size_t first = 0, end = 0; first < count; first = end) {
    const uint32_t shard = shard_at(first);
    while (end < count && shard_at(end) == shard) ++end;
    erase_where(offers_[shard][rank],
                [&](const Offer& other) { return other.step == 0 && other.number != number; });
    Offer& offer = offer_of(shard, rank, number);
    offer.slices.push_back({payload.slice(first * sizeof(int64_t), (end - first) * sizeof(int64_t)),
                            rows + first * width_ * sizeof(float)});
    offer.rows += end - first;
    count_if_whole(shard, offer);
  }
}

void Ballots::vote(uint32_t rank, uint32_t number, uint32_t step, const ShardSet& shards,
                   const Vote& vote) {
  Tally& tally = tallies_[step];
  tally.is_split |=
      tally.voters != 0 && Rule::fields(std::as_const(tally.rule)) != Rule::fields(vote.rule);
  tally.voters = vote.voters;
  tally.rule = vote.rule;
  shards.for_each([&](uint32_t shard) {
    Offer& offer = offer_of(shard, rank, number);
    if (offer.step != 0) throw Garbled();
    offer.step = step;
    offer.expected_rows = vote.starts.empty() ? 0 : vote.starts[shard + 1] - vote.starts[shard];
    offer.scale = vote.scale;
    ++tally.open_offers;
    count_if_whole(shard, offer);
  });
}

size_t Ballots::merge(const Terms& terms, MergedGradient& merged) const {
  size_t offered = 0;
  for (const auto& [offer, scale] : terms) offered += offer->rows;
  merged.numbering.restart(offered);
  if (merged.rows.size() < offered * width_) merged.rows.resize(offered * width_);
  const size_t width = width_;
  for (const auto& term : terms) {
    const float scale = term.second;
    for (const Slice& slice : term.first->slices) {
      const std::byte* row = slice.rows;
      for (size_t at = 0; at < slice.ids.size(); at += sizeof(int64_t)) {
        const size_t known = merged.numbering.ids().size();
        const size_t number = merged.numbering.number_of(load<int64_t>(slice.ids.data() + at));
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
  if (tally.whole_offers[shard] < tally.voters) return std::nullopt;
  Terms terms;
  for (const auto& [rank, offers] : offers_[shard]) {
    for (const Offer& offer : offers) {
      if (offer.step == step) terms.emplace_back(&offer, offer.scale);
    }
  }
  merge(tally.is_split ? Terms() : terms, merged);
  for (auto& [rank, offers] : offers_[shard]) {
    erase_where(offers, [step](const Offer& offer) { return offer.step == step; });
  }
  const Rule rule = tally.rule;
  tally.whole_offers[shard] = 0;
  tally.open_offers -= terms.size();
  if (tally.open_offers == 0) tallies_.erase(found);
  return rule;
}

ShardNorm Ballots::measure(uint32_t shard, const Measure& measure, MergedGradient& merged) const {
  Terms terms;
  for (const auto& [rank, offers] : offers_[shard]) {
    for (const Offer& offer : offers) {
      const bool is_meant = rank < measure.offers.size() && offer.number == measure.offers[rank];
      if (is_meant) terms.emplace_back(&offer, measure.scales[rank]);
    }
  }
  ShardNorm norm;
  norm.offered = merge(terms, merged);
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

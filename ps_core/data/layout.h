// How an operation is cut into chunks, and which site sums each. Every rank derives the same
// layout from the same plan. No bit of a result depends on it.
#pragma once

#include "ps_core/data/signature.h"
#include "ps_core/data/topology.h"

namespace bps {

constexpr uint8_t kFullSpeed = 255;

struct Plan {
  uint64_t id = 0;
  int64_t priority = 0;
  uint64_t sequence = 0;
  uint32_t chunk_bytes = 0;     // Of the largest chunks.
  std::vector<uint8_t> speeds;  // Of each server's link. Empty if all are at kFullSpeed.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.priority, self.sequence, self.chunk_bytes, self.speeds);
  }
};

// The part of a sum that each site takes, so that all links finish together.
std::vector<double> shares_of_sum(const Topology& topology, const std::vector<uint8_t>& speeds);

struct Chunk {
  size_t offset;
  size_t size;  // May be 0.
  uint32_t site;
  uint32_t stripe;
};

// The tensor is cut into equal rounds, and each round into one chunk for each site that serves,
// in proportion to its share. So any stretch of the tensor loads all links evenly.
class Layout {
 public:
  Layout(const Topology& topology, const Signature& signature, const Plan& plan);

  size_t chunks() const { return rounds_ * seats_.size(); }
  size_t round_bytes() const { return bytes_ / rounds_; }
  Chunk chunk(size_t index) const;

 private:
  struct Seat {
    uint32_t site;
    uint32_t start;  // In the round, as a fraction of kWhole.
  };
  static constexpr uint32_t kWhole = 1U << 30;

  void seat_by_share(const std::vector<double>& shares);
  void seat_a_sample(const std::vector<double>& shares, size_t count);
  size_t start_of(size_t index) const;

  size_t bytes_;
  uint64_t id_;
  uint32_t stripes_;
  size_t rounds_ = 1;
  std::vector<Seat> seats_;
};

}  // namespace bps

// How a stretch of bytes is cut into chunks, and which site serves each. Every rank derives the
// same layout from the same plan. No bit of a plain sum depends on it.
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
  std::vector<Block> blocks;    // Of a ragged operation: those that concern the receiver's host.
  std::vector<int32_t> absent;  // Ranks that have called join().
  uint16_t epoch = 0;           // Its chunks are for no server that came later than this.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.priority, self.sequence, self.chunk_bytes, self.speeds,
                    self.blocks, self.absent, self.epoch);
  }
};

// The part of a sum among `hosts` that each site takes, so that all links finish together.
std::vector<double> shares_of_sum(const Topology& topology, const std::vector<uint32_t>& hosts,
                                  const std::vector<uint8_t>& speeds);

struct Chunk {
  size_t offset;
  size_t size;  // May be 0.
  uint32_t site;
  uint64_t turn;  // For the choice of a stripe. It differs from one round to the next.
};

// The tensor is cut into equal rounds, and each round into one chunk for each site that serves,
// in proportion to its share. So any stretch of the tensor loads all links evenly.
class Layout {
 public:
  static constexpr size_t kAlignment = 64;

  Layout(size_t bytes, const std::vector<double>& shares, uint64_t id, uint32_t chunk_bytes,
         size_t alignment = kAlignment);
  Layout(size_t bytes, uint32_t only_site, uint64_t id, uint32_t chunk_bytes);
  // Chunks of exactly that size. Only the id and a chunk's number decide where it is served.
  static Layout of_partitions(size_t bytes, const std::vector<double>& shares, uint64_t id,
                              size_t partition_bytes);

  size_t chunks() const;
  size_t round_bytes() const;
  Chunk chunk(size_t index) const;

 private:
  struct Seat {
    uint32_t site;
    uint32_t start;  // In the round, as a fraction of kWhole.
  };
  static constexpr uint32_t kWhole = 1U << 30;

  void seat_by_share(const std::vector<double>& shares);
  void seat_a_sample(const std::vector<double>& shares, size_t count);
  void count_rounds(double largest_share, uint32_t chunk_bytes);
  size_t start_of(size_t index) const;

  size_t bytes_;
  uint64_t id_;
  size_t alignment_ = kAlignment;
  size_t partition_bytes_ = 0;
  size_t rounds_ = 1;
  std::vector<Seat> seats_;
};

}  // namespace bps

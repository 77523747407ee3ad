// A tensor's layout: how a range of bytes is cut into chunks, and which site sums each chunk.
//
// Every rank derives the same layout from the same plan. The layout never changes a bit of an
// uncompressed sum. These are plain values, which belong to no thread.
#pragma once

#include "ps_core/protocol/signature.h"
#include "ps_core/topology/topology.h"

namespace bps {

// The speed of a spare server whose link is as fast as a worker's. A speed of 0 leaves it out.
constexpr uint8_t kFullSpeed = 255;

// The matcher's answer for an operation that travels in chunks.
struct Plan {
  uint64_t id = 0;  // Unique in the job.
  // All ranks order their operations by these two, whatever each of them submitted.
  int64_t priority = 0;
  uint64_t sequence = 0;
  uint32_t chunk_bytes = 0;     // The size of the largest chunks.
  std::vector<uint8_t> speeds;  // Of each server's link. Empty if all are at kFullSpeed.
  std::vector<Block> blocks;    // Of a ragged operation: those that concern the receiver's host.
  std::vector<int32_t> absent;  // Ranks that have called join().
  uint16_t server_version = 0;  // No chunk goes to a server that came after this version.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.priority, self.sequence, self.chunk_bytes, self.speeds,
                    self.blocks, self.absent, self.server_version);
  }
};

// A site's entry in the `speeds` of a Plan. A worker host always has kFullSpeed.
uint8_t speed_of_site(const Topology& topology, const std::vector<uint8_t>& speeds, size_t site);

// The fraction of a sum among `hosts` that each site takes, so that all links finish together. The
// result has one entry for each site of the job. `speeds` is as in a Plan.
std::vector<double> shares_of_sum(const Topology& topology, const std::vector<uint32_t>& hosts,
                                  const std::vector<uint8_t>& speeds);

struct Chunk {
  size_t offset;
  size_t size;               // May be 0.
  uint32_t site;             // Where the chunk is summed.
  uint64_t stripe_selector;  // Chooses the stripe. It differs from one round to the next.
};

// The bytes are cut into equal rounds. A *round* has one chunk for each summing site, sized by that
// site's share. So any part of the tensor loads all links evenly.
class Layout {
 public:
  static constexpr size_t kAlignment = 64;

  // Chunks of at most `chunk_bytes`, which start at multiples of `alignment`.
  Layout(size_t bytes, const std::vector<double>& shares, uint64_t id, uint32_t chunk_bytes,
         size_t alignment = kAlignment);
  // The same, with all chunks summed at one site.
  Layout(size_t bytes, uint32_t only_site, uint64_t id, uint32_t chunk_bytes);
  // Chunks of exactly `partition_bytes`, except for the last. For given shares, a chunk's site
  // depends only on `id` and on the chunk's index.
  static Layout of_partitions(size_t bytes, const std::vector<double>& shares, uint64_t id,
                              size_t partition_bytes);

  size_t chunks() const;
  size_t round_bytes() const;
  Chunk chunk(size_t index) const;

 private:
  static constexpr uint32_t kWholeRound = 1U << 30;

  // One site's portion of each round. It ends where the next portion starts.
  struct Portion {
    uint32_t site;
    uint32_t start;  // From 0 to kWholeRound.
  };

  void divide_by_share(const std::vector<double>& shares);
  void divide_among_a_few(const std::vector<double>& shares, size_t count);
  void count_rounds(double largest_share, uint32_t chunk_bytes);
  size_t start_of(size_t index) const;

  size_t bytes_;
  uint64_t id_;
  size_t alignment_ = kAlignment;
  size_t partition_bytes_ = 0;  // 0 unless the layout comes from of_partitions().
  size_t rounds_ = 1;
  std::vector<Portion> portions_;
};

}  // namespace bps

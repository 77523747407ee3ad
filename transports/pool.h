// A pool of payload buffers, which one thread owns. It grows to the most that was ever in use at
// once. It hands out the buffer that came back last, which is the likeliest to be in cache.
#pragma once

#include <array>
#include <deque>

#include "transports/buffer.h"
#include "transports/system.h"

namespace bps {

// A pool must outlive its buffers.
class Pool {
 public:
  Buffer take(size_t size);  // At most kMaxPayload bytes.
  Buffer copy(const void* data, size_t size);
  // Adds a slab before it is needed, so that a van can register it.
  const Slab& add_slab();

 private:
  static constexpr size_t kSlabBytes = size_t{2} << 20;
  static constexpr size_t kSmallestBlock = 64;

  struct Region {
    Mapping mapping{kSlabBytes};
    Slab slab{mapping.data(), kSlabBytes};
    size_t used = 0;
  };

  class Block final : public Lease {
   public:
    Block(const Slab& slab, std::byte* data, Block*& free_list)
        : slab_(slab), data_(data), free_list_(free_list) {}
    const Slab* slab() const override { return &slab_; }

   private:
    friend class Pool;
    void returned() noexcept override { next_ = std::exchange(free_list_, this); }

    const Slab& slab_;
    std::byte* data_;
    Block*& free_list_;
    Block* next_ = nullptr;
  };

  Block& carve(size_t bytes, Block*& free_list);

  std::deque<Region> regions_;
  size_t current_ = 0;  // The region from which new blocks come.
  std::deque<Block> blocks_;
  std::array<Block*, 16> free_{};  // By size: kSmallestBlock << index.
};

}  // namespace bps

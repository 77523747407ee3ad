// TableSpec: what a table is. These are plain values, which any thread may copy.
#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>

#include "ps_core/kernels/dtype.h"
#include "transports/bytes.h"

namespace bps {

// Checkpoints are stored by shard, so the number of shards and shard_of() must never change.
constexpr uint32_t kShards = 256;
constexpr size_t kMaxRowBytes = size_t{128} << 10;  // With its state, a row must fit a message.
constexpr size_t kMaxTableNameBytes = 256;

// The finalizer of SplitMix64. Each bit of the result depends on every bit of the input.
constexpr uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The finalizer of MurmurHash3, which does the same for 32 bits and vectorises.
constexpr uint32_t scrambled32(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

constexpr uint64_t id_hash(int64_t id) { return scrambled(static_cast<uint64_t>(id)); }
constexpr uint32_t shard_of(int64_t id) { return static_cast<uint32_t>(id_hash(id) >> 56); }

struct ShardSet {
  std::array<uint64_t, kShards / 64> words{};

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.words[0], self.words[1], self.words[2], self.words[3]);
  }
  void add(uint32_t shard) { words.at(shard / 64) |= uint64_t{1} << shard % 64; }
  bool has(uint32_t shard) const { return (words[shard / 64] >> shard % 64 & 1) != 0; }
  // The lowest shard from `shard` on, or kShards.
  uint32_t next(uint32_t shard) const {
    while (shard < kShards && !has(shard)) ++shard;
    return shard;
  }
  template <typename Action>
  void for_each(Action action) const {
    for (uint32_t shard = next(0); shard < kShards; shard = next(shard + 1)) action(shard);
  }
};

struct TableSpec {
  uint64_t key = 0;  // Stands for the table in messages. A table that is loaded gets a new one.
  std::string name;
  uint32_t width = 0;
  DType dtype = DType::kFloat32;  // Of the stored rows.
  // A first value is center + spread * x, where x is standard normal, or uniform in (-1, 1).
  bool is_normal = false;
  float center = 0;
  float spread = 0;
  uint64_t seed = 0;               // The user's seed, mixed with the table's name.
  uint32_t admit_after = 1;        // A row is stored from the n-th step that has a gradient for it.
  uint32_t expire_after = 0;       // It goes after so many steps without one. Zero means never.
  std::optional<int64_t> zero_id;  // Its first value is zero.
  bool ends_with_generation = false;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.key, self.name, self.width, self.dtype, self.is_normal, self.center,
                    self.spread, self.seed, self.admit_after, self.expire_after, self.zero_id,
                    self.ends_with_generation);
  }
  bool operator==(const TableSpec& other) const { return fields(*this) == fields(other); }

  bool is_valid() const;
  // Only these tables take gradients, and have first values other than zero.
  bool is_trainable() const { return dtype == DType::kFloat32 || dtype == DType::kBFloat16; }
  size_t row_bytes() const { return width * size_of(dtype); }
  size_t gradient_bytes() const { return width * sizeof(float); }
};

}  // namespace bps

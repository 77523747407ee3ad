#include "ps_core/packing/code_tables.h"

#include <algorithm>
#include <functional>

#include "ps_core/coding/mixing.h"

namespace bps {
namespace {

// More samples than this make the code no smaller.
constexpr size_t kMaxSamples = 256;
// What a table costs beside its symbols and bitmaps, in bits: its other fields, and for each byte
// that passes through it, a price for the time that this takes.
constexpr float kTableBits = 64;
constexpr float kTimeBits = 0.1F;

// The bytes that a sample holds more than once, each as (times seen) x 256 + the byte.
using Common = std::array<uint32_t, kMaxSamples / 2 + 1>;

// Fills `common`, and returns the number of its entries.
size_t find_common(const std::byte* plane, size_t count, size_t samples, Common& common) {
  std::array<uint16_t, 256> seen{};
  size_t found = 0;
  for (uint32_t i = 0; i < samples; ++i) {
    const auto byte = static_cast<uint8_t>(plane[position_of_sample(i, count)]);
    common[found] = byte;
    found += ++seen[byte] == 2 ? 1U : 0U;
  }
  for (size_t i = 0; i < found; ++i) common[i] |= uint32_t{seen[common[i]]} << 8;
  return found;
}

}  // namespace

CodeTables::CodeTables(const std::byte* plane, size_t count) {
  const size_t samples = std::min(count / 2, kMaxSamples);
  Common common;
  const auto found = common.begin() + find_common(plane, count, samples, common);
  const auto is_frequent = [samples](uint32_t entry) {
    return (entry >> 8) * kMaxRanks >= samples;
  };
  if (std::none_of(common.begin(), found, is_frequent)) return;  // As with random bits.
  std::sort(common.begin(), found, std::greater());
  ranks_ = std::min(static_cast<size_t>(found - common.begin()), kMaxRanks);

  // bytes[r] estimates how many of the plane's bytes have rank r or a later one.
  std::array<float, kMaxRanks + 1> bytes{static_cast<float>(count)};
  for (size_t rank = 0; rank < ranks_; ++rank) {
    symbols_[rank] = static_cast<uint8_t>(common[rank]);
    bytes[rank + 1] =
        bytes[rank] - static_cast<float>((common[rank] >> 8) * count) / static_cast<float>(samples);
  }
  // cost[r] is the fewest bits that those bytes can take. It follows from the later ranks' costs.
  std::array<float, kMaxRanks + 1> cost;
  cost[ranks_] = 8 * bytes[ranks_];
  for (size_t rank = ranks_; rank-- != 0;) {
    cost[rank] = 8 * bytes[rank];
    if (rank + 1 == ranks_ && rank != 0 && bytes[ranks_] < 1) {
      cost[rank] = 0;  // Only one byte is left, which makes a constant plane.
      continue;
    }
    for (uint8_t bits = 1; bits <= kMaxCodeBits; ++bits) {
      const float with_table = kTableBits + static_cast<float>(8 * symbols_of(bits)) +
                               (static_cast<float>(bits) + kTimeBits) * bytes[rank] +
                               cost[std::min(rank + symbols_of(bits), ranks_)];
      if (with_table >= cost[rank]) continue;
      cost[rank] = with_table;
      bits_[rank] = bits;
    }
  }
}

}  // namespace bps

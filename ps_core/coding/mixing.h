// Hashing and sampling that give the same result on every host.
#pragma once

#include <cstdint>

namespace bps {

// Spreads the bits of both numbers over the result. Chain calls to hash more numbers.
constexpr uint64_t mixed(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ seed >> 31) * 0xbf58476d1ce4e5b9 + value + 1;
  bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
  return bits ^ bits >> 29;
}

// The position of a sample among `count` items. Samples are spaced by the golden ratio, because
// evenly spaced ones could all hit the same column of a matrix.
constexpr uint64_t position_of_sample(uint32_t sample, uint64_t count) {
  const uint32_t fraction = sample * 0x9e3779b9;
  return fraction * count >> 32;
}

}  // namespace bps

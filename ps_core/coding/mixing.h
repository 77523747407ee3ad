#pragma once

#include <cstdint>

namespace bps {

// Spreads the bits of both numbers over the result. Every rank gets the same.
constexpr uint64_t mixed(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ seed >> 31) * 0xbf58476d1ce4e5b9 + value + 1;
  bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
  return bits ^ bits >> 29;
}

}  // namespace bps

// Chooses the tables through which one plane is coded. See plane_code.h. This is a plain value.
//
// A sample of the plane ranks its bytes, with the commonest first. The first table takes the first
// few ranks, the next table the next few, and so on. What is left to choose is each table's size.
#pragma once

#include <array>

#include "ps_core/kernels/planes.h"

namespace bps {

// How many bytes a table holds whose codes have so many bits. One code is the escape.
constexpr size_t symbols_of(unsigned bits) { return (size_t{1} << bits) - 1; }

class CodeTables {
 public:
  CodeTables(const std::byte* plane, size_t count);

  // The bits in each code of a table that starts at `rank`. 0 if the rest is best left raw.
  unsigned bits_from(size_t rank) const { return rank < ranks_ ? bits_[rank] : 0; }
  // The byte with that rank. A table that reaches beyond the last rank repeats the last byte.
  uint8_t symbol(size_t rank) const { return symbols_[rank < ranks_ ? rank : ranks_ - 1]; }

 private:
  // Rarer bytes than these would need codes of over 8 bits.
  static constexpr size_t kMaxRanks = 40;

  size_t ranks_ = 0;
  std::array<uint8_t, kMaxRanks> symbols_{};
  std::array<uint8_t, kMaxRanks> bits_{};
};

}  // namespace bps

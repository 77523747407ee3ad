// Chunks without their zeros. A packed chunk lists its runs of 64-byte lines that have any bit set,
// and then holds just those lines. Negative zero counts as a value, so no bit of a sum changes.
#pragma once

#include <vector>

#include "transports/pool.h"

namespace bps {

struct Run {
  uint16_t first;  // Both count lines.
  uint16_t length;
};

struct Runs {
  size_t dense_bytes = 0;
  std::vector<Run> runs;  // In order, and apart.

  static Runs all(size_t dense_bytes);
  void add(const Runs& other);  // Makes the union.
  size_t value_bytes() const;
  bool is_worth_packing() const;
  // A packed chunk whose last value_bytes() are still to be written.
  Buffer start(Pool& pool) const;
};

struct Packed {
  Runs present;
  Buffer values;

  static Packed read(const Buffer& payload);  // Throws Garbled.
  // As if it had been packed with `wider`, which covers its own runs.
  void widen(const Runs& wider, std::byte* target, bool target_is_zero = false) const;
};

// A guess at the share of its lines that are not zero, from a few of them.
double density_of(const Buffer& dense);
// Empty if that would save too little. Dense data is told by the guess, without being read.
Buffer pack(const Buffer& dense, Pool& pool);

}  // namespace bps

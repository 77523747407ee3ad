// Leaving out a chunk's runs of zeros. The types are plain values.
//
// A chunk is cut into lines of 64 bytes. A run is a stretch of lines that each have some bit set.
// Negative zero counts as a value, so leaving out the other lines changes no bit of a sum.
#pragma once

#include <vector>

#include "transports/pool.h"

namespace bps {

// Both fields count lines.
struct Run {
  uint16_t first;
  uint16_t length;
};

// The lines of a chunk that are present.
struct Runs {
  size_t dense_bytes = 0;  // A chunk of over kMaxPayload must have all its lines.
  std::vector<Run> runs;   // In rising order, with a gap between any two.

  static Runs all(size_t dense_bytes);
  void check() const;           // Throws Garbled unless a peer may have sent these runs.
  void add(const Runs& other);  // Makes this the union. Throws Garbled if the sizes differ.
  size_t value_bytes() const;   // The size of the lines that are present.
  // Whether the runs and their lines are at least an eighth smaller than the chunk.
  bool are_worthwhile() const;
};

// A chunk as the lines that are present. All other lines are zeros.
struct Lines {
  Runs present;
  Buffer values;

  static Lines all_of(const Buffer& dense) { return {Runs::all(dense.size()), dense}; }
  // Leaves out the lines of zeros if that is worthwhile. A chunk that density_of finds dense is not
  // scanned.
  static Lines without_zeros(const Buffer& dense, Pool& pool);

  bool are_all() const { return values.size() == present.dense_bytes; }
  // Writes the values that the chunk would have with the runs `wider`, which must cover its own.
  // The added lines are zeros.
  void widen(const Runs& wider, std::byte* target, bool target_is_zero = false) const;
  // The same, but returns `values` if no line is added, and otherwise a new buffer.
  Buffer widened(const Runs& wider, Pool& pool) const;
  Buffer dense(Pool& pool) const {
    return are_all() ? values : widened(Runs::all(present.dense_bytes), pool);
  }
};

// Estimates the fraction of a chunk's lines that are not zero, from a few of them.
double density_of(const Buffer& dense);

}  // namespace bps

// Helpers for vectors of 16 bytes, which every processor has.
//
// Wider vectors would gain little, because the loops that use these are limited by memory. One
// width also gives the same bits on every processor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "transports/bytes.h"

namespace bps {

using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));
constexpr size_t kVectorFloats = 4;

// Loads up to kVectorFloats floats, and fills the rest of the vector with zeros.
inline Floats load_some(const float* from, size_t count) {
  Floats values{};
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

inline Words bits_of(Floats values) { return load<Words>(&values); }
inline Floats floats_of(Words bits) { return load<Floats>(&bits); }
inline Floats magnitudes_of(Floats values) { return floats_of(bits_of(values) & 0x7fffffff); }
inline bool any(Words mask) {
  using Halves = uint64_t __attribute__((vector_size(16)));
  const auto halves = load<Halves>(&mask);
  return (halves[0] | halves[1]) != 0;
}

// Calls `step(index, filled)` for each vector of an array of `count` floats. `filled` is the number
// of floats in that vector, and is a constant for the compiler in all calls but the last.
template <typename Step>
__attribute__((always_inline)) inline void for_vectors(size_t count, Step step) {
  size_t index = 0;
#pragma GCC unroll 4
  for (; index + kVectorFloats <= count; index += kVectorFloats) step(index, kVectorFloats);
  if (index < count) step(index, count - index);
}

}  // namespace bps

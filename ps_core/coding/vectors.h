// Vectors of 16 bytes, which every processor has. The loops over them are bound by memory, and give
// the same bits everywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace bps {

using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));
constexpr size_t kLanes = 4;

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(void* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

// Up to kLanes floats. The other lanes are zero.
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

// Calls `step(index, lanes)` for each vector. `lanes` is a constant in all calls but the last.
template <typename Step>
__attribute__((always_inline)) inline void for_vectors(size_t count, Step step) {
  size_t index = 0;
#pragma GCC unroll 4
  for (; index + kLanes <= count; index += kLanes) step(index, kLanes);
  if (index < count) step(index, count - index);
}

}  // namespace bps

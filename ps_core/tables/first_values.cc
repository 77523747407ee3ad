#include "ps_core/tables/first_values.h"

#include <algorithm>
#include <cmath>

#include "ps_core/kernels/sum.h"

namespace bps {
namespace {

constexpr uint32_t kBlock = 256;  // The columns that are drawn at once.

// The middle of one of 2^23 equal parts of (-1, 1).
inline float uniform(uint32_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 8 | 1)) * 0x1p-23F - 1;
}

// The C library's logarithm differs between systems. This one is exact to six digits.
inline float logarithm(float value) {
  int32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  const int32_t exponent = (bits - 0x3f3504f3) >> 23;  // It leaves a mantissa of 0.71 to 1.41.
  bits -= exponent * (1 << 23);
  float mantissa = 0;
  std::memcpy(&mantissa, &bits, sizeof bits);
  const float x = (mantissa - 1) / (mantissa + 1);
  const float square = x * x;
  const float series = 1 + square * (1.0F / 3 + square * (1.0F / 5 + square * (1.0F / 7)));
  return static_cast<float>(exponent) * 0.69314718F + 2 * x * series;
}

// Taylor's series, for angles from -pi/2 to pi/2.
inline float sine(float x) {
  const float square = x * x;
  const float tail = 1.0F / 120 - square * (1.0F / 5040 - square * (1.0F / 362880));
  return x * (1 - square * (1.0F / 6 - square * tail));
}

// Draws `count` columns, from `first` on. Normal values come from the Box-Muller transform.
void draw(const TableSpec& spec, uint64_t row_seed, uint32_t first, uint32_t count, float* values) {
  const auto low = static_cast<uint32_t>(row_seed);
  const auto high = static_cast<uint32_t>(row_seed >> 32);
  const float center = spec.center;
  const float spread = spec.spread;
  if (!spec.is_normal) {
#pragma omp simd
    for (uint32_t i = 0; i < count; ++i) {
      values[i] = center + spread * uniform(scrambled32(scrambled32(low + first + i) ^ high));
    }
    return;
  }
#pragma omp simd
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t bits = scrambled32(scrambled32(low + first + i) ^ high);
    const float radius = std::sqrt(-2 * logarithm(0.5F + 0.5F * uniform(bits)));
    const float angle = 1.57079633F * uniform(scrambled32(bits + high));
    values[i] = center + spread * radius * sine(angle);
  }
}

}  // namespace

void write_first_value(const TableSpec& spec, int64_t id, std::byte* row) {
  if (!spec.is_trainable() || id == spec.zero_id || (spec.center == 0 && spec.spread == 0)) {
    std::memset(row, 0, spec.row_bytes());
    return;
  }
  const uint64_t row_seed = scrambled(spec.seed ^ id_hash(id));
  if (spec.dtype == DType::kFloat32) {
    return draw(spec, row_seed, 0, spec.width, reinterpret_cast<float*>(row));
  }
  std::array<float, kBlock> block{};
  for (uint32_t first = 0; first < spec.width; first += kBlock) {
    const uint32_t count = std::min(kBlock, spec.width - first);
    draw(spec, row_seed, first, count, block.data());
    convert(DType::kFloat32, reinterpret_cast<const std::byte*>(block.data()), spec.dtype,
            row + first * size_of(spec.dtype), count);
  }
}

}  // namespace bps

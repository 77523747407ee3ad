#include <algorithm>
#include <array>
#include <cstring>

#include "ps_core/kernels/sum.h"

namespace bps {
namespace {

template <typename From, typename To>
void cast_each(const std::byte* input, std::byte* output, size_t elements) {
  for (size_t i = 0; i < elements; ++i) {
    From value = 0;
    std::memcpy(&value, input + i * sizeof value, sizeof value);
    const auto cast = static_cast<To>(value);
    std::memcpy(output + i * sizeof cast, &cast, sizeof cast);
  }
}

// Converts directly. Exactly one of the two types must be fp32.
void convert_directly(DType from, const std::byte* input, DType to, std::byte* output,
                      size_t elements) {
  if (from == DType::kFloat64) return cast_each<double, float>(input, output, elements);
  if (to == DType::kFloat64) return cast_each<float, double>(input, output, elements);
  Sum sum{to == DType::kFloat32 ? from : to, &input, 1, output, elements};
  sum.recast = to == DType::kFloat32 ? Recast::kWiden : Recast::kNarrow;
  sum_kernels().front().run(sum);
}

}  // namespace

void convert(DType from, const std::byte* input, DType to, std::byte* output, size_t elements) {
  if (from == to) {
    std::copy_n(input, elements * size_of(to), output);
  } else if (from == DType::kFloat32 || to == DType::kFloat32) {
    convert_directly(from, input, to, output, elements);
  } else {
    constexpr size_t kBatch = 1024;
    std::array<std::byte, kBatch * sizeof(float)> floats{};
    for (size_t at = 0; at < elements; at += kBatch) {
      const size_t count = std::min(kBatch, elements - at);
      convert_directly(from, input + at * size_of(from), DType::kFloat32, floats.data(), count);
      convert_directly(DType::kFloat32, floats.data(), to, output + at * size_of(to), count);
    }
  }
}

}  // namespace bps

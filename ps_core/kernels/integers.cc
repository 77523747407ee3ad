#include "ps_core/kernels/integers.h"

#include <cstring>
#include <limits>

namespace bps {
namespace {

__extension__ using Int128 = __int128;

// Calls `visit` with a value of the C++ type for `dtype`, and one of its wide type.
template <typename Visit>
auto with_types(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{}, int32_t{});
    case DType::kUInt8:
      return visit(uint8_t{}, int32_t{});
    case DType::kInt16:
      return visit(int16_t{}, int64_t{});
    case DType::kInt32:
      return visit(int32_t{}, int64_t{});
    default:
      return visit(int64_t{}, Int128{});
  }
}

template <typename In, typename Wide, typename Out>
void add_and_divide(const Sum& sum, Wide divisor) {
  for (size_t i = 0; i < sum.elements; ++i) {
    Wide total = 0;
    for (size_t input = 0; input < sum.input_count; ++input) {
      In value;
      std::memcpy(&value, sum.inputs[input] + i * sizeof value, sizeof value);
      __builtin_add_overflow(total, value, &total);  // A peer's values may overflow. This wraps.
    }
    const auto result = static_cast<Out>(total / divisor - (total % divisor < 0 ? 1 : 0));
    std::memcpy(sum.output + i * sizeof result, &result, sizeof result);
  }
}

template <typename T>
T clamped(double value) {
  using Limits = std::numeric_limits<T>;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value > static_cast<double>(Limits::min()) ? static_cast<T>(value) : Limits::min();
}

}  // namespace

void scale_integers(const Sum& sum) {
  with_types(sum.dtype, [&](auto value, auto /*wide*/) {
    for (size_t i = 0; i < sum.elements; ++i) {
      std::memcpy(&value, sum.inputs[0] + i * sizeof value, sizeof value);
      value = clamped<decltype(value)>(static_cast<double>(value) * sum.factor);
      std::memcpy(sum.output + i * sizeof value, &value, sizeof value);
    }
  });
}

size_t wide_size_of(DType dtype) {
  return with_types(dtype, [](auto /*narrow*/, auto wide) { return sizeof wide; });
}

void sum_widening(const Sum& sum) {
  with_types(sum.dtype, [&](auto narrow, auto wide) {
    add_and_divide<decltype(narrow), decltype(wide), decltype(wide)>(sum, 1);
  });
}

void average_integers(const Sum& sum, bool wide_inputs) {
  with_types(sum.dtype, [&](auto narrow, auto wide) {
    using Narrow = decltype(narrow);
    using Wide = decltype(wide);
    if (wide_inputs) {
      add_and_divide<Wide, Wide, Narrow>(sum, static_cast<Wide>(sum.divisor));
    } else {
      add_and_divide<Narrow, Wide, Narrow>(sum, static_cast<Wide>(sum.divisor));
    }
  });
}

}  // namespace bps

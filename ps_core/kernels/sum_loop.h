// The loop of the sum kernels, written once for vectors of any width. See vector.h for the rules.
//
// The parameter `Isa` gives kBytes, the width of a vector, and widen_half and narrow_half, which
// convert between fp16 and fp32.
#pragma once

#include "ps_core/kernels/vector.h"

namespace bps {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

constexpr size_t kPrefetchDistance = 1024;

// A format says how elements lie in memory (Stored), and in which type they are added up (Total).
// `widen` turns the first into the second, and `finish` divides, scales and converts back.
template <typename Isa, typename T>
struct Integers {
  using Element = T;
  using Stored = Vector<T, Isa::kBytes>;
  using Total = Stored;
  static constexpr bool kWeighted = false;
  static Total widen(Stored stored) { return stored; }
  static Stored finish(Total total, const Sum& /*sum*/) { return total; }
};

template <typename Isa, typename T>
struct Floats : Integers<Isa, T> {
  using Total = Vector<T, Isa::kBytes>;
  static Total finish(Total total, const Sum& sum) {
    const auto by = static_cast<T>(sum.divisor);
    // The reciprocal of a power of two is exact, and multiplying is much faster.
    total = (sum.divisor & (sum.divisor - 1)) == 0 ? total * (1 / by) : total / by;
    if (sum.factor != 1) total *= static_cast<T>(sum.factor);
    const Total nan = Total{} + static_cast<T>(__builtin_nan(""));
    return total == total ? total : nan;  // NOLINT(misc-redundant-expression)
  }
};

template <typename Isa>
struct Halves {
  using Element = uint16_t;
  using Stored = Vector<uint16_t, Isa::kBytes / 2>;
  using Total = Vector<float, Isa::kBytes>;
  static constexpr bool kWeighted = true;
  static Total widen(Stored stored) { return Isa::widen_half(stored); }
  static Stored finish(Total total, const Sum& sum) {
    return Isa::narrow_half(Floats<Isa, float>::finish(total, sum));
  }
};

template <typename Isa>
struct BrainFloats : Halves<Isa> {
  using Stored = Vector<uint16_t, Isa::kBytes / 2>;
  using Total = Vector<float, Isa::kBytes>;
  using Bits = Vector<uint32_t, Isa::kBytes>;
  static Total widen(Stored stored) {
    return bits_as<Total>(__builtin_convertvector(stored, Bits) << 16);
  }
  static Stored finish(Total total, const Sum& sum) {
    const auto bits = bits_as<Bits>(Floats<Isa, float>::finish(total, sum));
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Stored);
  }
};

template <Fold kFold, typename Total>
__attribute__((always_inline)) inline Total fold(Total total, Total value) {
  if constexpr (kFold == Fold::kAdd) {
    return total + value;
  } else if constexpr (kFold == Fold::kMultiply) {
    return total * value;
  } else if constexpr (kFold == Fold::kAnd) {
    return total & value;
  } else if constexpr (kFold == Fold::kOr) {
    return total | value;
  } else if constexpr (kFold == Fold::kXor) {
    return total ^ value;
  } else {
    const auto beaten = kFold == Fold::kMin ? value < total : value > total;
    return (beaten | (value != value)) ? value : total;  // NOLINT(misc-redundant-expression)
  }
}

// Sums kVectors vectors at `offset`. `bytes` is less than a vector's size only at the array's end.
template <typename Format, Fold kFold, size_t kVectors>
__attribute__((always_inline)) inline void sum_block(const Sum& sum, size_t offset, size_t bytes) {
  using Stored = typename Format::Stored;
  typename Format::Total totals[kVectors]{};  // NOLINT(modernize-avoid-c-arrays)
  size_t input = 0;
  do {
    // The processor's own prefetcher stops at the end of each page.
    for (size_t line = 0; line < kVectors * sizeof(Stored); line += 64) {
      __builtin_prefetch(sum.inputs[input] + offset + line + kPrefetchDistance);
    }
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      Stored stored{};
      __builtin_memcpy(&stored, sum.inputs[input] + offset + v * sizeof stored, bytes);
      auto value = Format::widen(stored);
      if constexpr (Format::kWeighted) {
        if (sum.weights != nullptr) value *= sum.weights[input];
      }
      totals[v] = input == 0 ? value : fold<kFold>(totals[v], value);
    }
  } while (++input < sum.input_count);
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) {
    const Stored stored = Format::finish(totals[v], sum);
    __builtin_memcpy(sum.output + offset + v * sizeof stored, &stored, bytes);
  }
}

// `sum` is passed by value, so that the compiler knows that no store to the output changes it.
template <typename Format, Fold kFold>
void sum_format(const Sum sum) {
  constexpr size_t kVector = sizeof(typename Format::Stored);
  const size_t bytes = sum.elements * sizeof(typename Format::Element);
  size_t offset = 0;
  for (; offset + 4 * kVector <= bytes; offset += 4 * kVector) {
    sum_block<Format, kFold, 4>(sum, offset, kVector);
  }
  for (; offset < bytes; offset += kVector) {
    sum_block<Format, kFold, 1>(sum, offset, bytes - offset < kVector ? bytes - offset : kVector);
  }
}

// Signed overflow is undefined, so sums and products use the unsigned type, which has the same
// bits.
template <typename Isa, Fold kFold, typename Signed, typename Unsigned>
void sum_signed(const Sum& sum) {
  if constexpr (kFold == Fold::kMin || kFold == Fold::kMax) {
    sum_format<Integers<Isa, Signed>, kFold>(sum);
  } else {
    sum_format<Integers<Isa, Unsigned>, kFold>(sum);
  }
}

template <typename Isa, Fold kFold>
void sum_type(const Sum& sum) {
  switch (sum.dtype) {
    case DType::kFloat16:
      return sum_format<Halves<Isa>, kFold>(sum);
    case DType::kBFloat16:
      return sum_format<BrainFloats<Isa>, kFold>(sum);
    case DType::kFloat32:
      return sum_format<Floats<Isa, float>, kFold>(sum);
    case DType::kFloat64:
      return sum_format<Floats<Isa, double>, kFold>(sum);
    case DType::kInt8:
      return sum_signed<Isa, kFold, int8_t, uint8_t>(sum);
    case DType::kUInt8:
      return sum_format<Integers<Isa, uint8_t>, kFold>(sum);
    case DType::kInt16:
      return sum_signed<Isa, kFold, int16_t, uint16_t>(sum);
    case DType::kInt32:
      return sum_signed<Isa, kFold, int32_t, uint32_t>(sum);
    case DType::kInt64:
      return sum_signed<Isa, kFold, int64_t, uint64_t>(sum);
  }
}

template <typename Format>
__attribute__((always_inline)) inline void recast_some(const Sum& sum, size_t at, size_t count) {
  typename Format::Stored narrow{};
  typename Format::Total wide{};
  if (sum.recast == Recast::kWiden) {
    __builtin_memcpy(&narrow, sum.inputs[0] + 2 * at, 2 * count);
    wide = Format::widen(narrow);
    __builtin_memcpy(sum.output + 4 * at, &wide, 4 * count);
  } else {
    __builtin_memcpy(&wide, sum.inputs[0] + 4 * at, 4 * count);
    narrow = Format::finish(wide, sum);
    __builtin_memcpy(sum.output + 2 * at, &narrow, 2 * count);
  }
}

template <typename Format>
void recast(const Sum sum) {
  constexpr size_t kEach = sizeof(typename Format::Stored) / 2;
  size_t at = 0;
  for (; at + kEach <= sum.elements; at += kEach) recast_some<Format>(sum, at, kEach);
  if (at < sum.elements) recast_some<Format>(sum, at, sum.elements - at);
}

template <typename Isa>
void sum_with(const Sum& sum) {
  if (sum.recast != Recast::kNone) {
    return sum.dtype == DType::kFloat16 ? recast<Halves<Isa>>(sum) : recast<BrainFloats<Isa>>(sum);
  }
  switch (sum.fold) {
    case Fold::kAdd:
      return sum_type<Isa, Fold::kAdd>(sum);
    case Fold::kMin:
      return sum_type<Isa, Fold::kMin>(sum);
    case Fold::kMax:
      return sum_type<Isa, Fold::kMax>(sum);
    case Fold::kMultiply:
      return sum_type<Isa, Fold::kMultiply>(sum);
    case Fold::kAnd:
      return sum_format<Integers<Isa, uint8_t>, Fold::kAnd>(sum);
    case Fold::kOr:
      return sum_format<Integers<Isa, uint8_t>, Fold::kOr>(sum);
    case Fold::kXor:
      return sum_format<Integers<Isa, uint8_t>, Fold::kXor>(sum);
  }
}

}  // namespace
}  // namespace bps

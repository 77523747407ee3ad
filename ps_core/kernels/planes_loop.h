// The loops of the plane kernels, written once for vectors of any width. See vector.h for the
// rules.
//
// The parameter `Isa` gives kBytes, the width of a vector, and these functions. In a mask, bit i
// belongs to byte i of a vector.
//
//   evens(a, b), odds(a, b)         every second byte of a, and then of b
//   zip_low(a, b), zip_high(a, b)   a[0], b[0], a[1], b[1] and so on: the first and the second half
//   top_bits(bytes)                 the mask of the bytes' highest bits
//   spread(mask)                    0xff for each bit that is set, and 0 for the others
//   look_up(table, codes)           table[code] for each code, which is below 16
//   compress(from, mask, to)        copies the vector's bytes that the mask selects, without gaps
//   expand(from, mask, to)          the reverse, with zeros in the gaps
#pragma once

#include "ps_core/kernels/vector.h"

namespace bps {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

// NOLINTBEGIN(modernize-avoid-c-arrays)

// For each mask of 8 bytes, the shuffles that compress and expand them. An index of 0x80 gives 0.
struct Shuffles {
  uint8_t compress[256][8]{};
  uint8_t expand[256][8]{};

  constexpr Shuffles() {
    for (unsigned mask = 0; mask < 256; ++mask) {
      uint8_t selected = 0;
      for (uint8_t i = 0; i < 8; ++i) {
        expand[mask][i] = 0x80;
        if ((mask >> i & 1) == 0) continue;
        compress[mask][selected] = i;
        expand[mask][i] = selected++;
      }
    }
  }
};

// compress and expand for processors without such instructions. `Isa` derives from this, and gives
// shuffle8(from, indices, to).
template <typename Isa>
struct ByShuffles {  // NOLINT(bugprone-crtp-constructor-accessibility): it is never made.
  static constexpr Shuffles kShuffles{};

  static void compress(const std::byte* from, uint64_t mask, std::byte* to) {
#pragma GCC unroll 4
    for (size_t i = 0; i < Isa::kBytes; i += 8) {
      const auto part = static_cast<uint8_t>(mask >> i);
      Isa::shuffle8(from + i, kShuffles.compress[part], to);
      to += __builtin_popcount(part);
    }
  }
  static void expand(const std::byte* from, uint64_t mask, std::byte* to) {
#pragma GCC unroll 4
    for (size_t i = 0; i < Isa::kBytes; i += 8) {
      const auto part = static_cast<uint8_t>(mask >> i);
      Isa::shuffle8(from, kShuffles.expand[part], to + i);
      from += __builtin_popcount(part);
    }
  }
};

// The arguments are passed by value, so that the compiler knows that no store changes them.
template <typename Isa>
class PlaneLoops {
 public:
  static void split(const SplitFloats& floats) {
    if (floats.dtype == DType::kFloat32) return split_type<DType::kFloat32>(floats);
    if (floats.dtype == DType::kFloat16) return split_type<DType::kFloat16>(floats);
    split_type<DType::kBFloat16>(floats);
  }
  static void merge(const SplitFloats& floats) {
    if (floats.dtype == DType::kFloat32) return merge_type<DType::kFloat32>(floats);
    if (floats.dtype == DType::kFloat16) return merge_type<DType::kFloat16>(floats);
    merge_type<DType::kBFloat16>(floats);
  }
  static size_t encode(const CodedPlane& coded) {
    constexpr size_t (*kByBits[])(CodedPlane){encode_bits<1>, encode_bits<2>, encode_bits<3>,
                                              encode_bits<4>};
    return kByBits[coded.bits - 1](coded);
  }
  static size_t decode(const CodedPlane& coded) {
    constexpr size_t (*kByBits[])(CodedPlane){decode_bits<1>, decode_bits<2>, decode_bits<3>,
                                              decode_bits<4>};
    return kByBits[coded.bits - 1](coded);
  }

 private:
  static constexpr size_t kBytes = Isa::kBytes;
  static constexpr size_t kMaskBytes = kBytes / 8;
  using Bytes = Vector<uint8_t, kBytes>;

  static Bytes load(const std::byte* from) {
    Bytes bytes;
    __builtin_memcpy(&bytes, from, kBytes);
    return bytes;
  }
  static void store(std::byte* to, Bytes bytes) { __builtin_memcpy(to, &bytes, kBytes); }
  // The processor's own prefetcher stops at the end of each page.
  static void prefetch(const std::byte* floats, size_t size) {
    for (size_t line = 0; line < size; line += 64) __builtin_prefetch(floats + line + 1024);
  }
  static Bytes all(unsigned value) { return Bytes{} + static_cast<uint8_t>(value); }
  // The mask of a vector's first `count` bytes.
  static uint64_t first(size_t count) {
    return ~uint64_t{0} >> (64 - (count < kBytes ? count : kBytes));
  }
  static uint64_t load_mask(const std::byte* bitmap, size_t at) {
    uint64_t mask = 0;
    __builtin_memcpy(&mask, bitmap + at / 8, kMaskBytes);
    return mask;
  }

  // Splits the kBytes floats at `from` into byte `at` and the following ones of each plane.
  template <DType kType>
  __attribute__((always_inline)) static void split_some(const std::byte* from,
                                                        const SplitFloats& to, size_t at) {
    // Of each float, `high` has the highest byte and `low` the next.
    Bytes low = Isa::evens(load(from), load(from + kBytes));
    Bytes high = Isa::odds(load(from), load(from + kBytes));
    if constexpr (kType == DType::kFloat32) {
      const Bytes more_low = Isa::evens(load(from + 2 * kBytes), load(from + 3 * kBytes));
      const Bytes more_high = Isa::odds(load(from + 2 * kBytes), load(from + 3 * kBytes));
      store(to.planes[2] + at, Isa::evens(high, more_high));
      store(to.planes[3] + at, Isa::evens(low, more_low));
      low = Isa::odds(low, more_low);
      high = Isa::odds(high, more_high);
    }
    if constexpr (kType == DType::kFloat16) {
      store(to.planes[0] + at, high & 0x7c);
      store(to.planes[1] + at, high & 0x83);
      store(to.planes[2] + at, low);
    } else {
      store(to.planes[0] + at, (high + high) | low >> 7);
      store(to.planes[1] + at, (high & 0x80) | (low & 0x7f));
    }
  }

  template <DType kType>
  __attribute__((always_inline)) static void merge_some(const SplitFloats& from, size_t at,
                                                        std::byte* to) {
    const Bytes exponent = load(from.planes[0] + at);
    const Bytes sign = load(from.planes[1] + at);
    const bool is_half = kType == DType::kFloat16;
    const Bytes low = is_half ? load(from.planes[2] + at) : exponent << 7 | (sign & 0x7f);
    const Bytes high = is_half ? exponent | sign : exponent >> 1 | (sign & 0x80);
    if constexpr (kType == DType::kFloat32) {
      const Bytes third = load(from.planes[2] + at);
      const Bytes lowest = load(from.planes[3] + at);
      interleave(Isa::zip_low(lowest, low), Isa::zip_low(third, high), to);
      interleave(Isa::zip_high(lowest, low), Isa::zip_high(third, high), to + 2 * kBytes);
    } else {
      interleave(low, high, to);
    }
  }
  __attribute__((always_inline)) static void interleave(Bytes evens, Bytes odds, std::byte* to) {
    store(to, Isa::zip_low(evens, odds));
    store(to + kBytes, Isa::zip_high(evens, odds));
  }

  template <DType kType>
  static void split_type(const SplitFloats split) {
    constexpr size_t kSize = size_of(kType);
    size_t at = 0;
    for (; at + kBytes <= split.count; at += kBytes) {
      prefetch(split.floats + at * kSize, kBytes * kSize);
      split_some<kType>(split.floats + at * kSize, split, at);
    }
    std::byte last[kBytes * kSize]{};
    __builtin_memcpy(last, split.floats + at * kSize, (split.count - at) * kSize);
    split_some<kType>(last, split, at);
  }

  template <DType kType>
  static void merge_type(const SplitFloats split) {
    constexpr size_t kSize = size_of(kType);
    size_t at = 0;
    for (; at + kBytes <= split.count; at += kBytes) {
      prefetch(split.floats + at * kSize, kBytes * kSize);
      merge_some<kType>(split, at, split.floats + at * kSize);
    }
    std::byte last[kBytes * kSize];
    merge_some<kType>(split, at, last);
    __builtin_memcpy(split.floats + at * kSize, last, (split.count - at) * kSize);
  }

  template <unsigned kBits>
  static size_t encode_bits(const CodedPlane coded) {
    Bytes symbols[1U << kBits];
    for (unsigned code = 0; code < 1U << kBits; ++code) symbols[code] = all(coded.symbols[code]);
    size_t escapes = 0;
    for (size_t at = 0; at < coded.count; at += kBytes) {
      const Bytes bytes = load(coded.plane + at);
      Bytes codes{};
#pragma GCC unroll 16
      for (unsigned code = 1; code < 1U << kBits; ++code) {
        codes = bytes == symbols[code] ? all(code) : codes;
      }
      const uint64_t valid = first(coded.count - at);
      uint64_t escaped = valid;
#pragma GCC unroll 4
      for (unsigned bit = 0; bit < kBits; ++bit) {
        const auto shifted = bits_as<Vector<uint16_t, kBytes>>(codes) << (7 - bit);
        const uint64_t mask = Isa::top_bits(bits_as<Bytes>(shifted)) & valid;
        __builtin_memcpy(coded.bitmaps[bit] + at / 8, &mask, kMaskBytes);
        escaped &= ~mask;
      }
      Isa::compress(coded.plane + at, escaped, coded.escapes + escapes);
      escapes += static_cast<size_t>(__builtin_popcountll(escaped));
    }
    return escapes;
  }

  // Two passes, because a load stalls if it follows at once on several smaller stores.
  template <unsigned kBits>
  static size_t decode_bits(const CodedPlane coded) {
    size_t escapes = 0;
    for (size_t at = 0; at < coded.count; at += kBytes) {
      uint64_t escaped = first(coded.count - at);
#pragma GCC unroll 4
      for (unsigned bit = 0; bit < kBits; ++bit) escaped &= ~load_mask(coded.bitmaps[bit], at);
      Isa::expand(coded.escapes + escapes, escaped, coded.plane + at);
      escapes += static_cast<size_t>(__builtin_popcountll(escaped));
    }
    for (size_t at = 0; at < coded.count; at += kBytes) {
      Bytes codes{};
#pragma GCC unroll 4
      for (unsigned bit = 0; bit < kBits; ++bit) {
        codes |= Isa::spread(load_mask(coded.bitmaps[bit], at)) & all(1U << bit);
      }
      store(coded.plane + at, load(coded.plane + at) | Isa::look_up(coded.symbols, codes));
    }
    return escapes;
  }
};

// NOLINTEND(modernize-avoid-c-arrays)

template <typename Isa>
constexpr PlaneKernel plane_kernel(const char* name, double speed) {
  using Loops = PlaneLoops<Isa>;
  return {name, speed, Loops::split, Loops::merge, Loops::encode, Loops::decode};
}

}  // namespace
}  // namespace bps

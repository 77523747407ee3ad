// The sum kernel for any processor. It converts fp16 with integer operations.
#include "ps_core/kernels/sum.h"
#include "ps_core/kernels/sum_loop.h"

namespace bps {
namespace {

// The compiler turns these vectors into whatever the target has, scalars included.
struct Portable {
  static constexpr size_t kBytes = 16;
  using Halves = Vector<uint16_t, kBytes / 2>;
  using Floats = Vector<float, kBytes>;
  using Bits = Vector<uint32_t, kBytes>;

  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);  // 2^-14 as fp32.
  static constexpr uint32_t kOverflow = (127 + 16) << 23;           // 2^16 as fp32.
  static constexpr uint32_t kInfinity = 0x7f800000;

  static Floats widen_half(Halves halves) {
    const Bits bits = __builtin_convertvector(halves, Bits);
    const Bits magnitude = bits & 0x7fff;
    const Bits subnormal = bits_as<Bits>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    Bits wide = (magnitude << 13) + kRebias;
    wide = magnitude >= 0x7c00 ? wide | kInfinity : wide;
    wide = magnitude < 0x400 ? subnormal : wide;
    return bits_as<Floats>(wide | (bits & 0x8000) << 16);
  }

  static Halves narrow_half(Floats floats) {
    const auto bits = bits_as<Bits>(floats);
    const Bits magnitude = bits & 0x7fffffff;
    // Just above 0.5, fp32 has steps of 2^-24, as fp16's subnormals do. So adding 0.5 rounds.
    const Bits subnormal = bits_as<Bits>(bits_as<Floats>(magnitude) + 0.5F) & 0x7ff;
    Bits narrow = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    narrow = magnitude < kSmallestNormal ? subnormal : narrow;
    narrow = magnitude >= kOverflow ? Bits{} + 0x7c00 : narrow;
    narrow = magnitude > kInfinity ? Bits{} + 0x7e00 : narrow;
    return __builtin_convertvector(narrow | ((bits >> 16) & 0x8000), Halves);
  }
};

}  // namespace

void sum_portable(const Sum& sum) { sum_with<Portable>(sum); }

}  // namespace bps

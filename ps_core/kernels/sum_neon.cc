// The sum kernel for 64-bit Arm processors.
#include "ps_core/kernels/sum.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "ps_core/kernels/sum_loop.h"

namespace bps {
namespace {

struct Neon {
  static constexpr size_t kBytes = 16;
  static Vector<float, kBytes> widen_half(Vector<uint16_t, kBytes / 2> halves) {
    return bits_as<Vector<float, kBytes>>(vcvt_f32_f16(bits_as<float16x4_t>(halves)));
  }
  static Vector<uint16_t, kBytes / 2> narrow_half(Vector<float, kBytes> floats) {
    return bits_as<Vector<uint16_t, kBytes / 2>>(vcvt_f16_f32(bits_as<float32x4_t>(floats)));
  }
};

}  // namespace

void sum_neon(const Sum& sum) { sum_with<Neon>(sum); }

}  // namespace bps
#endif

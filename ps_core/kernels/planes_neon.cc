// The plane kernel for 64-bit Arm processors.
#include "ps_core/kernels/planes.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "ps_core/kernels/planes_loop.h"

namespace bps {
namespace {

struct Neon : ByShuffles<Neon> {
  static constexpr size_t kBytes = 16;
  using Bytes = Vector<uint8_t, kBytes>;

  static Bytes evens(Bytes a, Bytes b) { return vuzp1q_u8(a, b); }
  static Bytes odds(Bytes a, Bytes b) { return vuzp2q_u8(a, b); }
  static Bytes zip_low(Bytes a, Bytes b) { return vzip1q_u8(a, b); }
  static Bytes zip_high(Bytes a, Bytes b) { return vzip2q_u8(a, b); }

  // Each byte's own bit in its half of a mask.
  static uint8x16_t own_bit() { return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)); }
  static uint64_t top_bits(Bytes bytes) {
    const uint8x16_t bits = vandq_u8(vtstq_u8(bytes, vdupq_n_u8(0x80)), own_bit());
    return uint64_t{vaddv_u8(vget_high_u8(bits))} << 8 | vaddv_u8(vget_low_u8(bits));
  }
  static Bytes spread(uint64_t mask) {
    const uint8x16_t own_half = vcombine_u8(vdup_n_u8(static_cast<uint8_t>(mask)),
                                            vdup_n_u8(static_cast<uint8_t>(mask >> 8)));
    return vtstq_u8(own_half, own_bit());
  }
  static Bytes look_up(const uint8_t* table, Bytes codes) {
    return vqtbl1q_u8(vld1q_u8(table), codes);
  }
  static void shuffle8(const std::byte* from, const uint8_t* indices, std::byte* to) {
    vst1_u8(reinterpret_cast<uint8_t*>(to),
            vtbl1_u8(vld1_u8(reinterpret_cast<const uint8_t*>(from)), vld1_u8(indices)));
  }
};

}  // namespace

constexpr PlaneKernel kNeonPlanes = plane_kernel<Neon>("neon", 2e9);

}  // namespace bps
#endif

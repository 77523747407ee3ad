// The sum kernel for x86-64 processors with AVX-512.
#include "ps_core/kernels/sum.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw")
#endif

#include "ps_core/kernels/sum_loop.h"

namespace bps {
namespace {

struct Avx512 {
  static constexpr size_t kBytes = 64;
  static Vector<float, kBytes> widen_half(Vector<uint16_t, kBytes / 2> halves) {
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(halves));
  }
  static Vector<uint16_t, kBytes / 2> narrow_half(Vector<float, kBytes> floats) {
    return bits_as<Vector<uint16_t, kBytes / 2>>(
        _mm512_maskz_cvtps_ph(0xffff, floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

void run(const Sum& sum) { sum_with<Avx512>(sum); }

}  // namespace
}  // namespace bps

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

void bps::sum_avx512(const Sum& sum) { run(sum); }
#endif

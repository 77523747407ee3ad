// The sum kernel for x86-64 processors with AVX2 and F16C.
#include "ps_core/kernels/sum.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c")
#endif

#include "ps_core/kernels/sum_loop.h"

namespace bps {
namespace {

struct Avx2 {
  static constexpr size_t kBytes = 32;
  static Vector<float, kBytes> widen_half(Vector<uint16_t, kBytes / 2> halves) {
    return _mm256_cvtph_ps(bits_as<__m128i>(halves));
  }
  static Vector<uint16_t, kBytes / 2> narrow_half(Vector<float, kBytes> floats) {
    return bits_as<Vector<uint16_t, kBytes / 2>>(
        _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

void run(const Sum& sum) { sum_with<Avx2>(sum); }

}  // namespace
}  // namespace bps

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

void bps::sum_avx2(const Sum& sum) { run(sum); }
#endif

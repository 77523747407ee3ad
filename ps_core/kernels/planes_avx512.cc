// The plane kernel for x86-64 processors whose AVX-512 has VBMI2, which compresses bytes.
#include "ps_core/kernels/planes.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512vbmi2,popcnt"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512bw,avx512vbmi2,popcnt")
#endif

#include "ps_core/kernels/planes_loop.h"

namespace bps {
namespace {

struct Avx512 {
  static constexpr size_t kBytes = 64;
  using Bytes = Vector<uint8_t, kBytes>;
  using Pairs = Vector<uint16_t, kBytes>;

  // Packing and unpacking work in each quarter of a vector by itself. Putting the eighths into
  // another order makes up for that.
  static Bytes narrow(Pairs a, Pairs b) {
    const __m512i packed = _mm512_packus_epi16(__m512i(a), __m512i(b));
    const __m512i order{0, 2, 4, 6, 1, 3, 5, 7};
    return Bytes(_mm512_maskz_permutexvar_epi64(0xff, order, packed));
  }
  static __m512i for_unpacking(Bytes bytes) {
    const __m512i order{0, 4, 1, 5, 2, 6, 3, 7};
    return _mm512_maskz_permutexvar_epi64(0xff, order, __m512i(bytes));
  }
  static Bytes evens(Bytes a, Bytes b) { return narrow(Pairs(a) & 0xff, Pairs(b) & 0xff); }
  static Bytes odds(Bytes a, Bytes b) { return narrow(Pairs(a) >> 8, Pairs(b) >> 8); }
  static Bytes zip_low(Bytes a, Bytes b) {
    return Bytes(_mm512_unpacklo_epi8(for_unpacking(a), for_unpacking(b)));
  }
  static Bytes zip_high(Bytes a, Bytes b) {
    return Bytes(_mm512_unpackhi_epi8(for_unpacking(a), for_unpacking(b)));
  }

  static uint64_t top_bits(Bytes bytes) { return _mm512_movepi8_mask(__m512i(bytes)); }
  static Bytes spread(uint64_t mask) { return Bytes(_mm512_movm_epi8(mask)); }
  static Bytes look_up(const uint8_t* table, Bytes codes) {
    const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Bytes(
        _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, entries), __m512i(codes)));
  }
  // Compressing straight to memory is very slow on AMD's Zen 4.
  static void compress(const std::byte* from, uint64_t mask, std::byte* to) {
    _mm512_storeu_si512(to, _mm512_maskz_compress_epi8(mask, _mm512_loadu_si512(from)));
  }
  static void expand(const std::byte* from, uint64_t mask, std::byte* to) {
    _mm512_storeu_si512(to, _mm512_maskz_expand_epi8(mask, _mm512_loadu_si512(from)));
  }
};

}  // namespace

constexpr PlaneKernel kAvx512Planes = plane_kernel<Avx512>("avx512", 4e9);

}  // namespace bps

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif

// The plane kernel for x86-64 processors with AVX2.
#include "ps_core/kernels/planes.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,popcnt"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,popcnt")
#endif

#include "ps_core/kernels/planes_loop.h"

namespace bps {
namespace {

struct Avx2 : ByShuffles<Avx2> {
  static constexpr size_t kBytes = 32;
  using Bytes = Vector<uint8_t, kBytes>;
  using Pairs = Vector<uint16_t, kBytes>;

  // Packing and unpacking work in each half of a vector by itself. Swapping the two middle quarters
  // makes up for that.
  static __m256i swap_middle(__m256i bytes) { return _mm256_permute4x64_epi64(bytes, 0b11011000); }
  static Bytes narrow(Pairs a, Pairs b) {
    return Bytes(swap_middle(_mm256_packus_epi16(__m256i(a), __m256i(b))));
  }
  static Bytes evens(Bytes a, Bytes b) { return narrow(Pairs(a) & 0xff, Pairs(b) & 0xff); }
  static Bytes odds(Bytes a, Bytes b) { return narrow(Pairs(a) >> 8, Pairs(b) >> 8); }
  static Bytes zip_low(Bytes a, Bytes b) {
    return Bytes(_mm256_unpacklo_epi8(swap_middle(__m256i(a)), swap_middle(__m256i(b))));
  }
  static Bytes zip_high(Bytes a, Bytes b) {
    return Bytes(_mm256_unpackhi_epi8(swap_middle(__m256i(a)), swap_middle(__m256i(b))));
  }

  static uint64_t top_bits(Bytes bytes) {
    return static_cast<uint32_t>(_mm256_movemask_epi8(__m256i(bytes)));
  }
  static Bytes spread(uint64_t mask) {
    constexpr int64_t kOnes = 0x0101010101010101;
    const auto own_part = Bytes(_mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(mask)),
                                                    __m256i{0, kOnes, 2 * kOnes, 3 * kOnes}));
    const auto own_bit = Bytes(Vector<uint64_t, kBytes>{} + 0x8040201008040201);
    return Bytes((own_part & own_bit) == own_bit);
  }
  static Bytes look_up(const uint8_t* table, Bytes codes) {
    const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(codes)));
  }
  static void shuffle8(const std::byte* from, const uint8_t* indices, std::byte* to) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                     _mm_shuffle_epi8(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)),
                                      _mm_loadl_epi64(reinterpret_cast<const __m128i*>(indices))));
  }
};

}  // namespace

constexpr PlaneKernel kAvx2Planes = plane_kernel<Avx2>("avx2", 4e9);

}  // namespace bps

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif

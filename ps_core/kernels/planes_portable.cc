// The plane kernel for any processor. It moves one byte at a time.
#include "ps_core/kernels/planes.h"
#include "ps_core/kernels/planes_loop.h"

namespace bps {
namespace {

struct Portable : ByShuffles<Portable> {
  static constexpr size_t kBytes = 16;
  using Bytes = Vector<uint8_t, kBytes>;

  // The vector whose byte i is byte_at(i).
  template <typename Function>
  static Bytes build(Function byte_at) {
    Bytes bytes{};
#pragma GCC unroll 16
    for (size_t i = 0; i < kBytes; ++i) bytes[i] = static_cast<uint8_t>(byte_at(i));
    return bytes;
  }
  static Bytes every_second(Bytes a, Bytes b, size_t first) {
    return build([&](size_t i) {
      const size_t at = (first + 2 * i) % kBytes;
      return i < kBytes / 2 ? a[at] : b[at];
    });
  }
  static Bytes zip(Bytes a, Bytes b, size_t first) {
    return build([&](size_t i) {
      const size_t at = first + i / 2;
      return i % 2 == 0 ? a[at] : b[at];
    });
  }
  static Bytes evens(Bytes a, Bytes b) { return every_second(a, b, 0); }
  static Bytes odds(Bytes a, Bytes b) { return every_second(a, b, 1); }
  static Bytes zip_low(Bytes a, Bytes b) { return zip(a, b, 0); }
  static Bytes zip_high(Bytes a, Bytes b) { return zip(a, b, kBytes / 2); }

  static uint64_t top_bits(Bytes bytes) {
    uint64_t mask = 0;
    for (size_t i = 0; i < kBytes; ++i) mask |= uint64_t{bytes[i]} >> 7 << i;
    return mask;
  }
  static Bytes spread(uint64_t mask) {
    return build([&](size_t i) { return (mask >> i & 1) * 0xff; });
  }
  static Bytes look_up(const uint8_t* table, Bytes codes) {
    return build([&](size_t i) { return table[codes[i]]; });
  }
  static void shuffle8(const std::byte* from, const uint8_t* indices, std::byte* to) {
    // Without a branch, which the processor could not predict.
    for (size_t i = 0; i < 8; ++i) {
      to[i] = from[indices[i] % 8] & static_cast<std::byte>((indices[i] >> 7) - 1);
    }
  }
};

}  // namespace

constexpr PlaneKernel kPortablePlanes = plane_kernel<Portable>("portable", 0.5e9);

}  // namespace bps

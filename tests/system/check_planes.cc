// Checks every plane kernel that this processor has against the portable one, for test_kernels.py.
// It prints the name of each kernel that passes.
#include <cstring>
#include <iostream>
#include <random>

#include "ps_core/kernels/planes.h"

namespace {

using Bytes = std::vector<std::byte>;

// The bytes that one kernel writes for one random case. Empty if it does not get its input back.
Bytes run_case(const bps::PlaneKernel& kernel, uint32_t seed) {
  std::mt19937 random(seed);
  const auto dtype = static_cast<bps::DType>(seed % 3);
  const size_t count = 1 + seed / 12;
  const size_t padded = count + bps::kPlanePadding;
  Bytes floats(count * bps::size_of(dtype));
  for (std::byte& byte : floats) byte = static_cast<std::byte>(random() % (1 + random() % 24) * 43);
  // The planes, the bitmaps and the escapes.
  std::vector<Bytes> arrays(bps::kMaxPlanes + bps::kMaxCodeBits + 1, Bytes(padded));
  bps::SplitFloats split{dtype, count, floats.data(), {}};
  for (size_t i = 0; i < bps::kMaxPlanes; ++i) split.planes[i] = arrays[i].data();
  kernel.split(split);

  Bytes written;
  const auto keep = [&](const std::byte* bytes, size_t size) {
    written.insert(written.end(), bytes, bytes + size);
  };
  for (size_t i = 0; i < bps::planes_of(dtype); ++i) {
    keep(split.planes[i], count);
    bps::CodedPlane coded{count, split.planes[i], 1 + seed % 4, {}, {}, arrays.back().data()};
    for (size_t code = 1; code < sizeof coded.symbols; ++code) {
      coded.symbols[code] = static_cast<uint8_t>(coded.plane[random() % count]);
    }
    for (size_t bit = 0; bit < coded.bits; ++bit) {
      coded.bitmaps[bit] = arrays[bps::kMaxPlanes + bit].data();
    }
    const size_t escapes = kernel.encode(coded);
    keep(coded.escapes, escapes);
    for (size_t bit = 0; bit < coded.bits; ++bit) keep(coded.bitmaps[bit], (count + 7) / 8);
    std::memset(coded.plane, 0x5a, count);
    if (kernel.decode(coded) != escapes) return {};
  }
  Bytes merged(floats.size() + 1, std::byte{0x5a});  // A store past the end spoils the last byte.
  split.floats = merged.data();
  kernel.merge(split);
  floats.push_back(std::byte{0x5a});
  return merged == floats ? written : Bytes();
}

}  // namespace

int main() {
  for (const bps::PlaneKernel& kernel : bps::plane_kernels()) {
    for (uint32_t seed = 0; seed < 12 * 200; ++seed) {
      const Bytes written = run_case(kernel, seed);
      if (!written.empty() && written == run_case(bps::kPortablePlanes, seed)) continue;
      std::cerr << kernel.name << " fails on case " << seed << '\n';
      return 1;
    }
    std::cout << kernel.name << '\n';
  }
}

// The quantizer "dithering", which rounds each magnitude at random to one of two adjacent levels.
//
// A payload is a float, the norm, and then 64-bit words of codes. An element's code has 2, 4, 8 or
// 16 bits, and is 2 x level + (1 if it is negative). With k levels, level l > 0 stands for
// norm x l / k, or for norm x 2^(l - k) if the levels are "natural".
//
// Each element takes the next number of one random stream, so the encoder cannot use vectors.
#include <cmath>
#include <vector>

#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

class Dithering final : public Quantizer {
 public:
  Dithering(const Coding& coding, size_t elements)
      : Quantizer(coding, elements), levels_(static_cast<uint32_t>(coding.k)) {
    while (levels_ >= 1U << (bits_ - 1)) bits_ *= 2;
  }

  size_t max_bytes() const override { return offset_of(elements_ + per_word() - 1); }

  Buffer encode(const float* values, Random& random, Pool& pool) const override {
    Buffer payload = take_any_size(pool, max_bytes());
    const float norm = norm_of(values);
    store(payload.data(), norm);
    const double top = coding_.natural ? std::ldexp(1.0, static_cast<int>(levels_) - 1) : levels_;
    for (size_t start = 0; start < elements_; start += per_word()) {
      uint64_t word = 0;
      for (size_t i = start; i < std::min(start + per_word(), elements_); ++i) {
        const double share = norm == 0 ? 0 : std::min(std::abs(double{values[i]}) / norm, 1.0);
        const uint64_t code = level_near(share * top, random.next()) << 1 | (values[i] < 0 ? 1 : 0);
        word |= code << (i - start) * bits_;
      }
      store(payload.data() + offset_of(start), word);
    }
    return payload;
  }

  void add_decoded(const Buffer& payload, float factor, float* total) const override {
    if (payload.size() != max_bytes()) throw Garbled();
    const double top = double{factor} * load<float>(payload.data());
    std::vector<float> decoded(2 * (size_t{levels_} + 1));
    for (size_t level = 1; level <= levels_; ++level) {
      const int below = static_cast<int>(level) - static_cast<int>(levels_);
      const double share =
          coding_.natural ? std::ldexp(1.0, below) : static_cast<double>(level) / levels_;
      decoded[2 * level] = static_cast<float>(share * top);
      decoded[2 * level + 1] = -decoded[2 * level];
    }
    for (size_t start = 0; start < elements_; start += per_word()) {
      auto word = load<uint64_t>(payload.data() + offset_of(start));
      for (size_t i = start; i < std::min(start + per_word(), elements_); ++i, word >>= bits_) {
        const size_t code = word & ((1U << bits_) - 1);
        if (code >= decoded.size()) throw Garbled();
        total[i] += decoded[code];
      }
    }
  }

 private:
  size_t per_word() const { return 64 / bits_; }
  size_t offset_of(size_t element) const {
    return sizeof(float) + element * bits_ / 64 * sizeof(uint64_t);
  }

  float norm_of(const float* values) const {
    if (coding_.l2) {
      double squares = 0;
      for (size_t i = 0; i < elements_; ++i) squares += double{values[i]} * values[i];
      return static_cast<float>(std::sqrt(squares));
    }
    Floats largest{};
    for_vectors(elements_, [&](size_t i, size_t filled) {
      const Floats some = magnitudes_of(load_some(values + i, filled));
      largest = some > largest ? some : largest;
    });
    return std::max({largest[0], largest[1], largest[2], largest[3]});
  }

  // Rounds `position`, which is in units of level 1, to the level below or above it. The chance of
  // rounding up is (position - below) / (above - below), so the result has no bias.
  uint64_t level_near(double position, uint64_t draw) const {
    auto low = static_cast<uint64_t>(static_cast<int64_t>(std::min<double>(position, levels_)));
    double chance = position - static_cast<double>(static_cast<int64_t>(low));
    if (coding_.natural && position >= 1) {
      // Levels are powers of two, so the exponent gives the lower one and the mantissa the chance.
      const auto bits = load<uint64_t>(&position);
      low = (bits >> 52) - 1022;
      chance =
          static_cast<double>(static_cast<int64_t>(bits & ((uint64_t{1} << 52) - 1))) * 0x1p-52;
    }
    return low + (static_cast<double>(static_cast<int64_t>(draw >> 11)) < chance * 0x1p53 ? 1 : 0);
  }

  uint32_t levels_;
  uint32_t bits_ = 2;  // In each code.
};

}  // namespace

std::unique_ptr<Quantizer> make_dithering(const Coding& coding, size_t elements) {
  return std::make_unique<Dithering>(coding, elements);
}

}  // namespace bps

// The quantizer "onebit", which keeps each element's sign.
//
// A payload is a float, the scale, and then four 32-bit words for each group of 128 elements. Bit j
// of word i is set if element 4j + i is negative. In that order a vector of four floats maps onto
// the four words without any shuffle.
#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

constexpr size_t kGroup = 32 * kVectorFloats;
using Bits = uint32_t __attribute__((vector_size(16)));

class OneBit final : public Quantizer {
 public:
  using Quantizer::Quantizer;

  size_t max_bytes() const override { return offset_of(elements_ + kGroup - 1); }

  Buffer encode(const float* values, Random& /*random*/, Pool& pool) const override {
    Buffer payload = take_any_size(pool, max_bytes());
    double total = 0;
    for (size_t start = 0; start < elements_; start += kGroup) {
      Bits signs{};
      Floats sums{};  // Of magnitude / kGroup, so that they cannot overflow.
      for_vectors(std::min(kGroup, elements_ - start), [&](size_t i, size_t filled) {
        const Floats some = load_some(values + start + i, filled);
        const Words negative = some < 0;
        signs |= load<Bits>(&negative) & (1U << i / kVectorFloats);
        sums += magnitudes_of(some) * (1.0F / kGroup);
      });
      store(payload.data() + offset_of(start), signs);
      total += double{(sums[0] + sums[1]) + (sums[2] + sums[3])} * kGroup;
    }
    const double mean = total / static_cast<double>(elements_);
    store(payload.data(), coding_.scaling ? static_cast<float>(mean) : 1.0F);
    return payload;
  }

  void add_decoded(const Buffer& payload, float factor, float* total) const override {
    if (payload.size() != max_bytes()) throw Garbled();
    const Words step = bits_of(Floats{} + factor * load<float>(payload.data()));
    for (size_t start = 0; start < elements_; start += kGroup) {
      auto signs = load<Bits>(payload.data() + offset_of(start));
      for_vectors(std::min(kGroup, elements_ - start), [&](size_t i, size_t filled) {
        const Bits sign = signs << 31;
        const Floats sum =
            load_some(total + start + i, filled) + floats_of(step ^ load<Words>(&sign));
        std::memcpy(total + start + i, &sum, filled * sizeof(float));
        signs >>= 1;
      });
    }
  }

 private:
  // Where the group of this element starts in a payload.
  static size_t offset_of(size_t element) {
    return sizeof(float) + element / kGroup * sizeof(Bits);
  }
};

}  // namespace

std::unique_ptr<Quantizer> make_one_bit(const Coding& coding, size_t elements) {
  return std::make_unique<OneBit>(coding, elements);
}

}  // namespace bps

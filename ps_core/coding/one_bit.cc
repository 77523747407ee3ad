// A scale, and then the signs. In each group of 128 elements, bit j of word i is element 4j + i, so
// that no step crosses a vector's lanes.
#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

constexpr size_t kGroup = 32 * kLanes;
using Bits = uint32_t __attribute__((vector_size(16)));

class OneBit final : public Quantizer {
 public:
  using Quantizer::Quantizer;

  size_t most_bytes() const override { return offset_of(elements_ + kGroup - 1); }

  Buffer encode(const float* values, Random& /*random*/, Pool& pool) const override {
    Buffer payload = take_any(pool, most_bytes());
    double total = 0;
    for (size_t start = 0; start < elements_; start += kGroup) {
      Bits signs{};
      Floats sums{};  // Divided first, so that they cannot overflow.
      for_vectors(std::min(kGroup, elements_ - start), [&](size_t i, size_t lanes) {
        const Floats some = load_some(values + start + i, lanes);
        const Words negative = some < 0;
        signs |= load<Bits>(&negative) & (1U << i / kLanes);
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
    if (payload.size() != most_bytes()) throw Garbled();
    const Words step = bits_of(Floats{} + factor * load<float>(payload.data()));
    for (size_t start = 0; start < elements_; start += kGroup) {
      auto signs = load<Bits>(payload.data() + offset_of(start));
      for_vectors(std::min(kGroup, elements_ - start), [&](size_t i, size_t lanes) {
        const Bits sign = signs << 31;
        const Floats sum =
            load_some(total + start + i, lanes) + floats_of(step ^ load<Words>(&sign));
        std::memcpy(total + start + i, &sum, lanes * sizeof(float));
        signs >>= 1;
      });
    }
  }

 private:
  static size_t offset_of(size_t element) {
    return sizeof(float) + element / kGroup * sizeof(Bits);
  }
};

}  // namespace

std::unique_ptr<Quantizer> make_one_bit(const Coding& coding, size_t elements) {
  return std::make_unique<OneBit>(coding, elements);
}

}  // namespace bps

#include "ps_core/coding/quantizer.h"

#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

// Sends the floats as they are. It serves a tensor that is too small to compress, but needs
// momentum.
class Uncompressed final : public Quantizer {
 public:
  using Quantizer::Quantizer;

  size_t max_bytes() const override { return elements_ * sizeof(float); }

  Buffer encode(const float* values, Random& /*random*/, Pool& pool) const override {
    Buffer payload = take_any_size(pool, max_bytes());
    std::memcpy(payload.data(), values, payload.size());
    return payload;
  }

  void add_decoded(const Buffer& payload, float factor, float* total) const override {
    if (payload.size() != max_bytes()) throw Garbled();
    for (size_t i = 0; i < elements_; ++i) {
      total[i] += factor * load<float>(payload.data() + i * sizeof(float));
    }
  }
};

}  // namespace

std::unique_ptr<Quantizer> make_quantizer(const Coding& coding, size_t elements) {
  switch (coding.method) {  // It has no default, so the compiler warns of a missing method.
    case Method::kOneBit:
      return make_one_bit(coding, elements);
    case Method::kTopK:
    case Method::kRandomK:
      return make_selection(coding, elements);
    case Method::kDithering:
      return make_dithering(coding, elements);
    case Method::kNone:
      break;
  }
  return std::make_unique<Uncompressed>(coding, elements);
}

bool all_finite(const float* values, size_t count) {
  constexpr int32_t kExponent = 0x7f800000;  // All of these bits are set in infinity and NaN.
  Words found{};
  for_vectors(count, [&](size_t i, size_t filled) {
    found |= (bits_of(load_some(values + i, filled)) & kExponent) == kExponent;
  });
  return !any(found);
}

}  // namespace bps

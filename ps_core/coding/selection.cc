// The quantizers "topk" and "randomk", which keep some elements and drop the rest.
//
// A payload is a 32-bit count, and then that many pairs of an index and a value, by rising index.
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/mixing.h"
#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/vectors.h"
#include "transports/erase_where.h"
#include "transports/van.h"

namespace bps {
namespace {

constexpr size_t kSamples = 4096;
constexpr size_t kStride = 4 * kVectorFloats;

struct Entry {
  uint32_t index;
  float value;
};

class Selection final : public Quantizer {
 public:
  using Quantizer::Quantizer;

  size_t max_bytes() const override { return sizeof(uint32_t) + wanted() * sizeof(Entry); }

  Buffer encode(const float* values, Random& random, Pool& pool) const override {
    const std::vector<uint32_t> chosen =
        coding_.method == Method::kTopK ? largest(values) : drawn(random);
    Buffer payload = take_any_size(pool, sizeof(uint32_t) + chosen.size() * sizeof(Entry));
    store(payload.data(), static_cast<uint32_t>(chosen.size()));
    std::byte* end = payload.data() + sizeof(uint32_t);
    for (const uint32_t index : chosen) {
      store(std::exchange(end, end + sizeof(Entry)), Entry{index, values[index]});
    }
    return payload;
  }

  void add_decoded(const Buffer& payload, float factor, float* total) const override {
    if (payload.size() < sizeof(uint32_t)) throw Garbled();
    const size_t count = load<uint32_t>(payload.data());
    if (count > wanted() || payload.size() != sizeof(uint32_t) + count * sizeof(Entry)) {
      throw Garbled();
    }
    for (size_t i = 0, earliest = 0; i < count; ++i) {
      const auto entry = load<Entry>(payload.data() + sizeof(uint32_t) + i * sizeof(Entry));
      if (entry.index < earliest || entry.index >= elements_) throw Garbled();
      earliest = size_t{entry.index} + 1;
      total[entry.index] += factor * entry.value;
    }
  }

 private:
  size_t wanted() const {
    const double k = coding_.k < 1 ? coding_.k * static_cast<double>(elements_) : coding_.k;
    return std::clamp<size_t>(static_cast<size_t>(k), 1, elements_);
  }

  std::vector<uint32_t> drawn(Random& random) const {
    std::vector<uint32_t> indices(wanted());
    for (uint32_t& index : indices) index = static_cast<uint32_t>(random.next() % elements_);
    std::sort(indices.begin(), indices.end());
    indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
    return indices;
  }

  // Estimates from a sample a magnitude that slightly more than wanted() elements reach, so that
  // only those need sorting. The margin is three standard deviations. Returns 0 if it cannot help.
  float estimate_cutoff(const float* values) const {
    const double expected =
        static_cast<double>(wanted() * kSamples) / static_cast<double>(elements_);
    const auto sample_rank = static_cast<size_t>(expected + 3 * std::sqrt(expected) + 2);
    if (elements_ < 4 * kSamples || sample_rank >= kSamples) return 0;
    std::vector<float> sample(kSamples);
    for (uint32_t i = 0; i < kSamples; ++i) {
      sample[i] = std::abs(values[position_of_sample(i, elements_)]);
    }
    const auto found = sample.begin() + static_cast<ptrdiff_t>(sample_rank);
    std::nth_element(sample.begin(), found, sample.end(), std::greater<>());
    return *found;
  }

  // The elements whose magnitude is at least `cutoff`. Zeros are left out, as they need no entry.
  std::vector<uint32_t> indices_at_least(const float* values, float cutoff) const {
    cutoff = std::max(cutoff, std::numeric_limits<float>::denorm_min());
    const auto reaches = [&](size_t i) {
      return magnitudes_of(load<Floats>(values + i)) >= cutoff;
    };
    std::vector<uint32_t> indices;
    size_t count = 0;
    for (size_t i = 0; i < elements_; i += kStride) {
      const size_t end = std::min(i + kStride, elements_);
      if (end == i + kStride &&
          !any(reaches(i) | reaches(i + 4) | reaches(i + 8) | reaches(i + 12))) {
        continue;
      }
      if (count + kStride > indices.size()) indices.resize(2 * (count + kStride));
      for (size_t j = i; j < end; ++j) {  // No branch, as it would be unpredictable.
        indices[count] = static_cast<uint32_t>(j);
        count += std::abs(values[j]) >= cutoff ? 1U : 0U;
      }
    }
    indices.resize(count);
    return indices;
  }

  // The wanted() elements with the largest magnitudes. Among equal ones, the lower index wins.
  std::vector<uint32_t> largest(const float* values) const {
    const float cutoff = estimate_cutoff(values);
    std::vector<uint32_t> indices = indices_at_least(values, cutoff);
    if (indices.size() < wanted() && cutoff != 0) indices = indices_at_least(values, 0);
    if (indices.size() <= wanted()) return indices;
    const auto key_of = [values](uint32_t index) {
      return uint64_t{load<uint32_t>(values + index) & 0x7fffffff} << 32 | ~index;
    };
    std::vector<uint64_t> keys(indices.size());
    std::transform(indices.begin(), indices.end(), keys.begin(), key_of);
    const auto last = keys.begin() + static_cast<ptrdiff_t>(wanted() - 1);
    std::nth_element(keys.begin(), last, keys.end(), std::greater<>());
    const auto loses = [&](uint32_t index) { return key_of(index) < *last; };
    erase_where(indices, loses);
    return indices;
  }
};

}  // namespace

std::unique_ptr<Quantizer> make_selection(const Coding& coding, size_t elements) {
  return std::make_unique<Selection>(coding, elements);
}

}  // namespace bps

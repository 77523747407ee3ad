// The compressors proper: from finite floats to a payload that is never empty, and back.
#pragma once

#include <memory>

#include "ps_core/coding/recipe.h"
#include "transports/pool.h"

namespace bps {

class Quantizer {
 public:
  Quantizer(const Coding& coding, size_t elements) : coding_(coding), elements_(elements) {}
  virtual ~Quantizer() = default;

  virtual size_t most_bytes() const = 0;
  virtual Buffer encode(const float* values, Random& random, Pool& pool) const = 0;
  // Adds `factor` times the decoded values. Throws Garbled at a length or an index that is wrong.
  virtual void add_decoded(const Buffer& payload, float factor, float* total) const = 0;

 protected:
  Coding coding_;
  size_t elements_;
};

std::unique_ptr<Quantizer> make_quantizer(const Coding& coding, size_t elements);

std::unique_ptr<Quantizer> make_one_bit(const Coding& coding, size_t elements);
std::unique_ptr<Quantizer> make_selection(const Coding& coding, size_t elements);
std::unique_ptr<Quantizer> make_dithering(const Coding& coding, size_t elements);

bool all_finite(const float* values, size_t count);

}  // namespace bps

// Quantizer: one compression method, which turns a partition's floats into a payload and back.
//
// A quantizer has no state: Compressor makes one for each use, on the I/O thread that needs it, and
// adds momentum and error feedback around it.
#pragma once

#include <memory>

#include "ps_core/coding/chunk_spec.h"
#include "transports/pool.h"

namespace bps {

class Quantizer {
 public:
  Quantizer(const Coding& coding, size_t elements) : coding_(coding), elements_(elements) {}
  virtual ~Quantizer() = default;

  // The largest size of a payload. The chunk schedule uses it to estimate the load on a link.
  virtual size_t max_bytes() const = 0;
  // Encodes `elements_` finite values, into a buffer from take_any_size. The payload must not be
  // empty, because that stands for values that are not finite. Draw only from `random`, and draw as
  // many numbers whatever the values are, so that the streams of all sides stay in step.
  virtual Buffer encode(const float* values, Random& random, Pool& pool) const = 0;
  // Adds `factor` times the decoded values to `total`, which has `elements_` floats. The payload
  // comes from a peer and may be unaligned. Throws Garbled if a length or an index in it is wrong.
  virtual void add_decoded(const Buffer& payload, float factor, float* total) const = 0;

 protected:
  Coding coding_;
  size_t elements_;  // In the partition. At least 1.
};

// Returns the quantizer for `coding.method`. The coding must have no problem().
std::unique_ptr<Quantizer> make_quantizer(const Coding& coding, size_t elements);

// The methods, each in a file of its own.
std::unique_ptr<Quantizer> make_one_bit(const Coding& coding, size_t elements);
std::unique_ptr<Quantizer> make_selection(const Coding& coding, size_t elements);
std::unique_ptr<Quantizer> make_dithering(const Coding& coding, size_t elements);

bool all_finite(const float* values, size_t count);

}  // namespace bps

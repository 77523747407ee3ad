// The lossless code for floats. It keeps no state, and runs on the thread that owns `pool`.
//
// Floats are cut into *segments*, and each segment is split into *planes*, which have one byte of
// each element (see kernels/planes.h). Some planes of real gradients hold few different bytes: an
// exponent has about 3 bits of entropy, and under autocast the low bytes are mostly zero. Each
// plane is written in one of three forms, after a byte that says which:
//
//   raw        its bytes
//   constant   one byte, which stands for all
//   coded      a table of its 2^b - 1 commonest bytes, for b from 1 to 4
//              b bitmaps, which give each byte a code of b bits. Code 0 is the *escape*.
//              the number of escapes, as a uint16
//              the escaped bytes
//
// The bitmaps and the escaped bytes are planes again. So a rare byte passes through several tables,
// and takes more bits than a common one. That is a prefix code, like Huffman's, but every step
// works on whole vectors. The tables are chosen from a sample of each plane.
#pragma once

#include <optional>

#include "ps_core/kernels/planes.h"
#include "transports/pool.h"

namespace bps {

class PlaneCode {
 public:
  // `dtype` must have planes.
  PlaneCode(DType dtype, Pool& pool, const PlaneKernel& kernel = plane_kernels().front())
      : dtype_(dtype), pool_(pool), kernel_(kernel) {}

  // Writes the code of `floats` to the start of `room`. Returns its size, if it has fitted.
  std::optional<size_t> encode(const Buffer& floats, const Buffer& room) const;
  // Fills `floats`. Throws Garbled unless `code` is the code of exactly that many bytes.
  void decode(const Buffer& code, const Buffer& floats) const;

 private:
  DType dtype_;
  Pool& pool_;
  const PlaneKernel& kernel_;
};

}  // namespace bps

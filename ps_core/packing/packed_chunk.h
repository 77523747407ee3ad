// Packing: all that makes a chunk smaller on a link without changing a bit of it. These functions
// keep no state, and run on the thread that owns `pool`.
//
// A *packed chunk* is a prefix, the runs of its lines that are not zero (zero_runs.h), and then the
// values of those lines. The values are either as they are, or in the plane code (plane_code.h).
#pragma once

#include "ps_core/kernels/dtype.h"
#include "ps_core/packing/zero_runs.h"

namespace bps {

// Returns the packed chunk with its values as they are. Empty if no line is left out.
Buffer pack_lines(const Lines& lines, Pool& pool);

// Returns the packed chunk with its values in the plane code. Empty if `dtype` has no planes, or if
// the code saves next to nothing.
//
// Whoever unpacks the chunk divides its values by `divisor`, which must be 1 unless they are
// float32. So an average can travel as its sum, whose low bits a division would fill.
Buffer pack_coded(const Lines& lines, DType dtype, uint32_t divisor, Pool& pool);

// Reads either kind. Coded values land in `preferred`, if it has the size of the dense chunk and
// all lines are present. Throws Garbled.
Lines unpack(const Buffer& packed, DType dtype, Pool& pool, const Buffer& preferred = {});

}  // namespace bps

// The compressor "threshold". It zeroes small blocks, which packing/zero_runs.h then leaves out of
// a sum.
#pragma once

#include "ps_core/kernels/dtype.h"

namespace bps {

constexpr size_t kThresholdBlock = 256;  // In elements. Blocks count from the tensor's start.

// Zeroes each block that has neither a magnitude above the threshold nor a NaN.
void clear_small_blocks(DType dtype, std::byte* data, size_t bytes, double threshold);

}  // namespace bps

// The lossy step before a block-sparse sum.
#pragma once

#include "ps_core/kernels/dtype.h"

namespace bps {

constexpr size_t kThresholdBlock = 256;  // Elements, counted from the tensor's start.

// Zeroes each block that has no magnitude above the threshold, and no NaN.
void clear_small_blocks(DType dtype, std::byte* data, size_t bytes, double threshold);

}  // namespace bps

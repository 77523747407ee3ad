// Leaves out all work on payloads. The linker sends the product's calls of memcpy(), memmove(),
// mmap(), madvise() and sum_kernels() here, so every copy is counted, wherever it is made.
#pragma once

#include <cstdint>

#include "transports/buffer.h"

namespace bps::simulated {

// Makes the memory of all ranks' tensors, which nothing ever changes. It has no runs of zeros.
const Slab& make_tensors(size_t bytes);

extern uint64_t bytes_copied;

}  // namespace bps::simulated

// heap.cc stands in for the pool and for results' memory. Theirs is rounded up and reused, so the
// sanitizer would miss a step past the end of a buffer, or its use after it was returned.
#pragma once

#include <new>

#include "tests/fuzz/script.h"

namespace bps::fuzz {

// For a result that is within its stated limit, but too large to try out.
struct OutOfMemory : std::bad_alloc {};

Buffer buffer_of(const Bytes& bytes);  // Of any size.

}  // namespace bps::fuzz

// The fuzzers' allocator. heap.cc replaces the buffer pool and the memory for results.
//
// The real allocators round sizes up and reuse memory. With them the sanitizer would miss a step
// past the end of a buffer, and the use of a buffer after it was returned.
#pragma once

#include <new>

#include "tests/fuzz/script.h"

namespace bps::test {

// Thrown for a result that is within its stated limit, but too large to allocate in a fuzzer.
struct OutOfMemory : std::bad_alloc {};

}  // namespace bps::test

// The operations that a fuzzed job's ranks ask for.
#pragma once

#include <deque>

#include "ps_core/data/operation.h"
#include "tests/fuzz/script.h"

namespace bps::fuzz {

// What all ranks have in common. An Operation may still refuse it.
Request some_request(Script& script, const Topology& topology);
// One rank's own, with memory that is kept in `tensors`.
Request with_tensors(Request request, int32_t rank, std::deque<Bytes>& tensors);

}  // namespace bps::fuzz

// The operations that a fuzzed job's ranks ask for.
#pragma once

#include <deque>

#include "ps_core/ops/operation.h"
#include "tests/fuzz/script.h"

namespace bps::test {

// The part of a request that all ranks have in common. Operation's constructor may still refuse it.
Request some_request(Script& script, const Topology& topology);
// Completes the request for one rank. Its tensor's memory is added to `tensors`.
Request with_tensors(Request request, int32_t rank, std::deque<Bytes>& tensors);

}  // namespace bps::test

// The readers of the wire. Each plays one input, and may end it with Garbled or a Failure.
#pragma once

#include "tests/fuzz/script.h"

namespace bps::fuzz {

void play_endpoints(Script& script);
void play_scheduler(Script& script);
void play_tcp(Script& script);
void play_rdma(Script& script);

}  // namespace bps::fuzz

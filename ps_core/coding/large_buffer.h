// Buffers for encoded chunks, which may be larger than a van's message. The mesh sends such a
// buffer in fragments.
#pragma once

#include "transports/pool.h"

namespace bps {

// Takes a buffer from the pool, or from the heap if it is too large for that. Call it on the pool's
// thread. Throws Garbled above kMaxEncodedChunk, because the size may come from a peer.
Buffer take_any_size(Pool& pool, size_t size);

}  // namespace bps

// Buffers beyond what a van carries in one message. The mesh sends those in fragments.
#pragma once

#include "transports/pool.h"

namespace bps {

// From the pool, if it is small enough. Throws Garbled above kMaxParcel.
Buffer take_any(Pool& pool, size_t size);

}  // namespace bps

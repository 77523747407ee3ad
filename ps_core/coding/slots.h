// Slots: the arrays that one endpoint keeps between operations. They hold compressors' state. A
// slot that was never written holds zeros.
//
// It belongs to a ChunkHandlers, and so to one I/O thread.
#pragma once

#include <map>
#include <vector>

#include "ps_core/coding/chunk_spec.h"
#include "transports/pool.h"

namespace bps {

class Slots {
 public:
  // Returns the slot's bytes. If its size has changed, it starts again from zeros.
  std::byte* open(const Slot& slot, size_t bytes);
  // Carries out the spec's access, and returns the answer. Throws Garbled at a wrong size.
  Buffer access(const ChunkSpec& spec, const Buffer& payload, Pool& pool);

 private:
  std::map<Slot, std::vector<std::byte>> slots_;
};

}  // namespace bps

// What one endpoint keeps between operations: compressors' state, and weights that train
// asynchronously. A slot that was never written holds zeros.
#pragma once

#include <map>
#include <vector>

#include "ps_core/coding/recipe.h"
#include "transports/pool.h"

namespace bps {

class Slots {
 public:
  // It starts again from zeros if the size has changed.
  std::byte* open(const Slot& slot, size_t bytes);
  Buffer access(const Recipe& recipe, const Buffer& payload, Pool& pool);

 private:
  std::map<Slot, std::vector<std::byte>> slots_;
};

}  // namespace bps

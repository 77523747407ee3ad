#include "ps_core/tables/spec.h"

#include <cmath>

namespace bps {

bool TableSpec::is_valid() const {
  return static_cast<size_t>(dtype) < kDTypes && name.size() <= kMaxTableNameBytes && width != 0 &&
         (is_trainable() ? gradient_bytes() : row_bytes()) <= kMaxRowBytes &&
         std::isfinite(center) && std::isfinite(spread) && admit_after != 0;
}

}  // namespace bps

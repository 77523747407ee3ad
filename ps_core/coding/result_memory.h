// Memory for results whose size the caller could not know. Fresh pages cost more than the copy
// that fills them, so the last few large blocks are kept for the next operations.
#pragma once

#include <cstddef>
#include <memory>

namespace bps {

constexpr size_t kMaxResultBytes = size_t{1} << 40;  // Where peers' counts of rows set the size.

// Any thread may call this, and any may let go of the block.
std::shared_ptr<std::byte> take_result_memory(size_t bytes);

}  // namespace bps

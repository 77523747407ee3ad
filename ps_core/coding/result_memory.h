// Memory for results whose size the caller cannot know, such as that of a gather.
//
// Faulting in fresh pages costs more than the copy that fills them. So the last few large blocks
// that were freed are kept for the next operations.
#pragma once

#include <cstddef>
#include <memory>

namespace bps {

// The limit for a result whose size follows from the numbers of rows that peers report.
constexpr size_t kMaxResultBytes = size_t{1} << 40;

// Any thread may call this, and any thread may free the block.
std::shared_ptr<std::byte> take_result_memory(size_t bytes);

}  // namespace bps

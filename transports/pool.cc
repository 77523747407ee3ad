#include "transports/pool.h"

#include <sys/mman.h>

#include <cstring>
#include <stdexcept>

#include "transports/van.h"

namespace bps {

Buffer Pool::take(size_t size) {
  if (size == 0) return {};
  if (size > kMaxPayload) throw std::length_error("a message is larger than any van carries");
  size_t index = 0;
  while ((kSmallestBlock << index) < size) ++index;
  Block*& free_list = free_[index];
  Block* block = free_list != nullptr ? std::exchange(free_list, free_list->next_)
                                      : &carve(kSmallestBlock << index, free_list);
  return {block->data_, size, block};
}

Buffer Pool::copy(const void* data, size_t size) {
  Buffer buffer = take(size);
  if (size != 0) std::memcpy(buffer.data(), data, size);
  return buffer;
}

Pool::Block& Pool::carve(size_t bytes, Block*& free_list) {
  if (regions_.empty() || regions_.back().used + bytes > kSlabBytes) {
    const Region& added = regions_.emplace_back();
    // A thread that only ever sends small messages should not pay for a huge page.
    if (regions_.size() > 1) madvise(added.slab.base, kSlabBytes, MADV_HUGEPAGE);
  }
  Region& region = regions_.back();
  std::byte* data = region.slab.base + region.used;
  region.used += bytes;
  return blocks_.emplace_back(region.slab, data, free_list);
}

}  // namespace bps

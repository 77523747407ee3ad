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

const Slab& Pool::add_slab() {
  const Region& added = regions_.emplace_back();
  // A thread that only ever sends small messages should not pay for a huge page.
  if (regions_.size() > 1) madvise(added.slab.base, kSlabBytes, MADV_HUGEPAGE);
  return added.slab;
}

Pool::Block& Pool::carve(size_t bytes, Block*& free_list) {
  if (!regions_.empty() && regions_[current_].used + bytes > kSlabBytes) ++current_;
  if (current_ == regions_.size()) add_slab();
  Region& region = regions_[current_];
  std::byte* data = region.slab.base + region.used;
  region.used += bytes;
  return blocks_.emplace_back(region.slab, data, free_list);
}

}  // namespace bps

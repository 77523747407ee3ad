#include "tests/fuzz/heap.h"

#include "ps_core/coding/result_memory.h"
#include "transports/pool.h"

namespace bps {
namespace {

constexpr size_t kMaxAllocatedResult = size_t{4} << 20;

}  // namespace

Buffer Pool::take(size_t size) {
  if (size > kMaxPayload) throw std::length_error("a message is larger than any van carries");
  return test::exact_buffer(size);
}

Buffer Pool::copy(const void* data, size_t size) {
  Buffer buffer = take(size);
  if (size != 0) std::memcpy(buffer.data(), data, size);
  return buffer;
}

// Only an RDMA van with a device asks for one.
const Slab& Pool::add_slab() { throw std::logic_error("this pool has no slabs"); }

std::shared_ptr<std::byte> take_result_memory(size_t bytes) {
  if (bytes > kMaxResultBytes) throw std::length_error("no stated limit bounds this result");
  if (bytes > kMaxAllocatedResult) throw test::OutOfMemory();
  return test::allocate_exactly(bytes);
}

}  // namespace bps

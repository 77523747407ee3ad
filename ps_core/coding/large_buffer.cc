#include "ps_core/coding/large_buffer.h"

#include "ps_core/coding/chunk_spec.h"
#include "ps_core/coding/result_memory.h"
#include "transports/van.h"

namespace bps {
namespace {

// The buffers that point into the memory own this together. The last one calls returned().
struct HeapLease final : Lease {
  explicit HeapLease(size_t size) : memory(take_result_memory(size)) {}
  void returned() noexcept override { const std::unique_ptr<HeapLease> self(this); }
  std::shared_ptr<std::byte> memory;
};

}  // namespace

Buffer take_any_size(Pool& pool, size_t size) {
  if (size <= kMaxPayload) return pool.take(size);
  if (size > kMaxEncodedChunk) throw Garbled();
  auto lease = std::make_unique<HeapLease>(size);
  std::byte* data = lease->memory.get();
  return {data, size, lease.release()};
}

}  // namespace bps

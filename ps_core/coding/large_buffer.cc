#include "ps_core/coding/large_buffer.h"

#include "ps_core/coding/recipe.h"
#include "ps_core/coding/result_memory.h"
#include "transports/van.h"

namespace bps {
namespace {

// Owned by its buffers.
struct HeapLease final : Lease {
  explicit HeapLease(size_t size) : memory(take_result_memory(size)) {}
  void returned() noexcept override { const std::unique_ptr<HeapLease> self(this); }
  std::shared_ptr<std::byte> memory;
};

}  // namespace

Buffer take_any(Pool& pool, size_t size) {
  if (size <= kMaxPayload) return pool.take(size);
  if (size > kMaxParcel) throw Garbled();
  auto lease = std::make_unique<HeapLease>(size);
  std::byte* data = lease->memory.get();
  return {data, size, lease.release()};
}

}  // namespace bps

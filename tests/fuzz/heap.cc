#include "tests/fuzz/heap.h"

#include "ps_core/coding/result_memory.h"
#include "transports/pool.h"

namespace bps {
namespace {

constexpr size_t kMostTriedOut = size_t{4} << 20;

std::shared_ptr<std::byte> allocate(size_t size) {
  return {static_cast<std::byte*>(operator new(size)), [](void* data) { operator delete(data); }};
}

// Owned by its buffers.
struct ExactLease final : Lease {
  explicit ExactLease(size_t size) : memory(allocate(size)) {}
  void returned() noexcept override { const std::unique_ptr<ExactLease> self(this); }
  std::shared_ptr<std::byte> memory;
};

Buffer take_exactly(size_t size) {
  if (size == 0) return {};
  auto lease = std::make_unique<ExactLease>(size);
  std::byte* data = lease->memory.get();
  return {data, size, lease.release()};
}

}  // namespace

Buffer fuzz::buffer_of(const Bytes& bytes) {
  Buffer buffer = take_exactly(bytes.size());
  std::copy(bytes.begin(), bytes.end(), buffer.data());
  return buffer;
}

Buffer Pool::take(size_t size) {
  if (size > kMaxPayload) throw std::length_error("a message is larger than any van carries");
  return take_exactly(size);
}

Buffer Pool::copy(const void* data, size_t size) {
  Buffer buffer = take(size);
  if (size != 0) std::memcpy(buffer.data(), data, size);
  return buffer;
}

std::shared_ptr<std::byte> take_result_memory(size_t bytes) {
  if (bytes > kMaxResultBytes) throw std::length_error("no stated limit bounds this result");
  if (bytes > kMostTriedOut) throw fuzz::OutOfMemory();
  return allocate(bytes);
}

}  // namespace bps

// Plain byte strings, and buffers of an exact size, for the native tests and the fuzzers.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "transports/buffer.h"

namespace bps::test {

using Bytes = std::vector<std::byte>;

// Heap memory of exactly `size` bytes, so that the sanitizer sees a step past its end.
inline std::shared_ptr<std::byte> allocate_exactly(size_t size) {
  return {static_cast<std::byte*>(operator new(size)), [](void* data) { operator delete(data); }};
}

// An uninitialised buffer of any size. Its memory is freed when its last copy goes.
inline Buffer exact_buffer(size_t size) {
  struct ExactLease final : Lease {
    explicit ExactLease(size_t bytes) : memory(allocate_exactly(bytes)) {}
    void returned() noexcept override { const std::unique_ptr<ExactLease> self(this); }
    std::shared_ptr<std::byte> memory;
  };
  if (size == 0) return {};
  auto lease = std::make_unique<ExactLease>(size);
  std::byte* data = lease->memory.get();
  return {data, size, lease.release()};
}

inline Buffer buffer_of(const Bytes& bytes) {
  Buffer buffer = exact_buffer(bytes.size());
  std::copy(bytes.begin(), bytes.end(), buffer.data());
  return buffer;
}

inline Bytes copy_of(const Buffer& buffer) {
  return {buffer.data(), buffer.data() + buffer.size()};
}

}  // namespace bps::test

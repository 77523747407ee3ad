// Buffer, a reference-counted view of bytes, by which payloads travel without a copy. The count is
// not atomic, so a buffer and all of its copies belong to one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace bps {

// Whole pages that stay mapped for as long as the vans that use them, so that a van may register
// them once.
struct Slab {
  std::byte* base;
  size_t size;
  bool holds_tensors = false;  // Otherwise it belongs to a pool or to a van.

  bool contains(const std::byte* data, size_t bytes) const {
    return data >= base && data + bytes <= base + size;
  }
};

// The owner of some memory, which keeps it valid while buffers point into it.
class Lease {
 public:
  Lease() = default;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  virtual ~Lease() = default;

  // Null for memory that may be freed and reused, whose registration must never be cached.
  virtual const Slab* slab() const { return nullptr; }

 private:
  friend class Buffer;
  // Called when the last buffer is gone. For a send, this is its completion.
  virtual void returned() noexcept = 0;

  uint32_t buffers_ = 0;
};

class Buffer {
 public:
  Buffer() = default;
  Buffer(std::byte* data, size_t size, Lease* lease) : data_(data), size_(size), lease_(lease) {
    if (lease_ != nullptr) ++lease_->buffers_;
  }
  Buffer(const Buffer& other) : Buffer(other.data_, other.size_, other.lease_) {}
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer() {
    if (lease_ != nullptr && --lease_->buffers_ == 0) lease_->returned();
  }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Slab* slab() const { return lease_ != nullptr ? lease_->slab() : nullptr; }
  // Whether somebody waits to get this memory back, as the owner of a tensor does.
  bool is_borrowed() const { return slab() == nullptr || slab()->holds_tensors; }
  Buffer slice(size_t offset, size_t size) const { return {data_ + offset, size, lease_}; }

 private:
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(lease_, other.lease_);
  }

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  Lease* lease_ = nullptr;
};

}  // namespace bps

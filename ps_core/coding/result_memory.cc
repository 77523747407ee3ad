#include "ps_core/coding/result_memory.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>

namespace bps {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMinCachedBytes = size_t{128} << 10;
constexpr size_t kMaxCachedBlocks = 8;
constexpr size_t kMaxCachedBytes = size_t{1} << 30;

struct Free {
  void operator()(std::byte* data) const { std::free(data); }
};
using Memory = std::unique_ptr<std::byte, Free>;

Memory allocate(size_t bytes) {
  Memory memory(static_cast<std::byte*>(std::aligned_alloc(kAlignment, bytes)));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

// Rounds a size up by at most an eighth, so that gathers of varying lengths can reuse a block.
size_t capacity_for(size_t bytes) {
  size_t step = kAlignment;
  while (step * 16 < bytes) step *= 2;
  return std::max((bytes + step - 1) / step * step, kAlignment);
}

// The freed blocks. All threads share it, under its lock.
class BlockCache {
 public:
  Memory take(size_t capacity) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(kept_.begin(), kept_.end(),
                                    [&](const Kept& kept) { return kept.capacity == capacity; });
    if (found == kept_.end()) return allocate(capacity);
    Memory memory = std::move(found->memory);
    kept_.erase(found);
    bytes_ -= capacity;
    return memory;
  }

  void put(Memory memory, size_t capacity) {
    if (getpid() != owner_) return;  // A forked child may have inherited the mutex locked.
    const std::lock_guard lock(mutex_);
    kept_.push_front({std::move(memory), capacity});
    bytes_ += capacity;
    while (kept_.size() > kMaxCachedBlocks || bytes_ > kMaxCachedBytes) {
      bytes_ -= kept_.back().capacity;
      kept_.pop_back();
    }
  }

 private:
  struct Kept {
    Memory memory;
    size_t capacity;
  };

  const pid_t owner_ = getpid();
  std::mutex mutex_;
  std::deque<Kept> kept_;  // The most recently freed comes first.
  size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<std::byte> take_result_memory(size_t bytes) {
  const size_t capacity = capacity_for(bytes);
  if (capacity < kMinCachedBytes) return allocate(capacity);
  static const auto cache = std::make_shared<BlockCache>();
  return {cache->take(capacity).release(),
          [owner = cache, capacity](std::byte* data) { owner->put(Memory(data), capacity); }};
}

}  // namespace bps

#include "transports/shm/board.h"

#include <cstring>

namespace bps::shm {

// The lowest slot is the likeliest to be in a cache.
Buffer Board::put(const Buffer& payload, SlotSet being_read) {
  const SlotSet free = ~(in_use_ | given_up_ | being_read);
  if (free == 0) return {};
  const auto slot = static_cast<uint32_t>(__builtin_ctzll(free));
  in_use_ |= SlotSet{1} << slot;
  uses_[slot].board = shared_from_this();
  uses_[slot].slot = slot;
  std::byte* const data = mapping_.data() + slot * kMaxPayload;
  std::memcpy(data, payload.data(), payload.size());
  return {data, payload.size(), &uses_[slot]};
}

std::optional<uint32_t> Board::slot_of(const Buffer& payload) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(payload.data()) - reinterpret_cast<uintptr_t>(mapping_.data());
  if (offset >= kBytes || offset % kMaxPayload != 0) return std::nullopt;
  return static_cast<uint32_t>(offset / kMaxPayload);
}

void Board::Use::returned() noexcept {
  const std::shared_ptr<Board> owner = std::move(board);
  owner->in_use_ &= ~(SlotSet{1} << slot);
}

}  // namespace bps::shm

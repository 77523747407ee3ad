// A board is memory in which one van puts a payload once, for several of its peers to read. So a
// host's result takes one copy, however many ranks get it. The van's thread owns its Board.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "transports/shm/memory.h"
#include "transports/van.h"

namespace bps::shm {

using SlotSet = uint64_t;  // One bit for each slot.

class Board : public std::enable_shared_from_this<Board> {
 public:
  static constexpr uint32_t kSlots = 64;
  static constexpr size_t kBytes = kSlots * kMaxPayload;  // Only touched pages take memory.

  // Copies the payload into a slot. Returns an empty buffer if all are in use here, or
  // `being_read`.
  Buffer put(const Buffer& payload, SlotSet being_read);
  // The slot at whose start the payload lies, if it does.
  std::optional<uint32_t> slot_of(const Buffer& payload) const;
  // Takes slots out of use for good, since a peer whose link has ended may still read them.
  void give_up(SlotSet slots) { given_up_ |= slots; }

  const Fd& memory() const { return memory_; }

 private:
  struct Use final : Lease {
    void returned() noexcept override;
    std::shared_ptr<Board> board;
    uint32_t slot = 0;
  };

  Fd memory_ = create_shared_memory(kBytes);
  Mapping mapping_{kBytes, &memory_};
  std::array<Use, kSlots> uses_;
  SlotSet in_use_ = 0;
  SlotSet given_up_ = 0;
};

}  // namespace bps::shm

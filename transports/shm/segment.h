// The memory that the two ends of a link share. Each direction has a ring of messages, and both
// take their payload slots from one set. Each end has a Segment, which its van's thread owns.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>

#include "transports/shm/board.h"

namespace bps::shm {

class Segment : public std::enable_shared_from_this<Segment> {
 public:
  static Fd create_memory() { return create_shared_memory(sizeof(Memory)); }
  static bool is_memory(const Fd& memory) { return is_shared_memory(memory, sizeof(Memory)); }

  // The two ends differ in `side`, 0 or 1.
  Segment(const Fd& memory, size_t side, Fd peer_doorbell);

  // Returns false if there is no room. `board_slot` is where the payload lies on this end's board,
  // if it does and the peer has been sent the board.
  bool write(const Label& label, const Buffer& payload, std::optional<uint32_t> board_slot);
  // The slots of this end's board that the peer has yet to finish with.
  SlotSet board_slots_being_read() const { return out_.board_slots_being_read.load(); }
  void wake_reader();

  bool readable() const;
  // Whether the next message lies on the peer's board, which is not mapped yet.
  bool needs_board() const;
  void map_board(const Fd& memory) {
    if (!peers_board_) peers_board_.emplace(Board::kBytes, &memory);
  }
  // Takes the next message, once readable(). Returns false if the peer wrote nonsense.
  bool read(Pool& pool, Label& label, Buffer& payload);
  void wake_writer();

  // Asks the peer to ring the doorbell at its next message, and also when there is room for
  // `blocked`, unless that is null. Returns false if either has happened already.
  bool arm(const Buffer* blocked);
  void disarm();

 private:
  static constexpr uint32_t kEntries = 256;
  static constexpr uint32_t kSlots = 64;

  struct Entry {
    Label label;
    uint32_t size;
    uint32_t slot;                     // From kSlots on, these are the writer's board's.
    std::array<std::byte, 216> small;  // A payload that fits here takes no slot.
  };

  struct Channel {
    alignas(64) std::atomic<uint32_t> written;
    alignas(64) std::atomic<uint32_t> read;
    alignas(64) std::atomic<uint32_t> reader_asleep;
    alignas(64) std::atomic<uint32_t> writer_blocked;
    alignas(64) std::atomic<SlotSet> board_slots_being_read;
    alignas(64) std::array<Entry, kEntries> ring;
  };

  struct Memory {
    std::array<Channel, 2> channels;
    alignas(64) std::atomic<SlotSet> busy_slots;
    // Only touched pages take memory, and a new slot is used only if few others are free.
    alignas(4096) std::array<std::array<std::byte, kMaxPayload>, kSlots> slots;
  };

  // A slot that the receiver reads in place.
  struct Loan final : Lease {
    void returned() noexcept override;
    std::shared_ptr<Segment> segment;
    uint32_t slot = 0;
  };

  bool has_room(size_t size) const;
  std::optional<uint32_t> take_slot();
  Buffer lend(uint32_t slot, std::byte* data, size_t size);
  void free_slot(uint32_t slot);

  Mapping mapping_;
  Memory& memory_;
  Channel& out_;
  Channel& in_;
  Fd peer_doorbell_;
  std::optional<Mapping> peers_board_;
  std::array<Loan, kSlots + Board::kSlots> loans_;
  uint32_t lent_ = 0;
  SlotSet used_ = 0;       // The slots that this end has ever read or written.
  SlotSet read_last_ = 0;  // Those that it has read, and not written since.
};

}  // namespace bps::shm

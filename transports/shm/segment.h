// The memory that two processes share: a ring of messages and a set of payload slots each way.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "transports/system.h"
#include "transports/van.h"

namespace bps::shm {

class Segment : public std::enable_shared_from_this<Segment> {
 public:
  static Fd create_memory();
  static bool is_memory(const Fd& memory);

  // The two ends differ in `side`, 0 or 1.
  Segment(const Fd& memory, size_t side, Fd peer_doorbell);

  bool write(const Label& label, const Buffer& payload);  // False if there is no room.
  void wake_reader();

  bool readable() const;
  // Takes the next message, once readable(). False if the peer wrote nonsense.
  bool read(Pool& pool, Label& label, Buffer& payload);
  void wake_writer();

  // Asks for the doorbell on the next message, and on new room if `blocked` is waiting for it.
  // False if that has happened already.
  bool arm(const Buffer* blocked);
  void disarm();

 private:
  static constexpr uint32_t kEntries = 256;
  static constexpr uint32_t kSlots = 32;

  struct Entry {
    Label label;
    uint32_t size;
    uint32_t slot;
    std::array<std::byte, 216> small;  // A payload that fits here takes no slot.
  };

  struct Channel {
    alignas(64) std::atomic<uint32_t> written;
    alignas(64) std::atomic<uint32_t> read;
    alignas(64) std::atomic<uint32_t> busy_slots;  // One bit each.
    alignas(64) std::atomic<uint32_t> reader_asleep;
    alignas(64) std::atomic<uint32_t> writer_blocked;
    alignas(64) std::array<Entry, kEntries> ring;
    // Only touched pages take memory, and the lowest free slot is always the one used.
    alignas(4096) std::array<std::array<std::byte, kMaxPayload>, kSlots> slots;
  };

  // A slot that the receiver reads in place.
  struct Loan final : Lease {
    void returned() noexcept override;
    std::shared_ptr<Segment> segment;
    uint32_t slot = 0;
  };

  bool has_room(size_t size) const;
  void free_slot(uint32_t slot);

  Mapping mapping_;
  Channel& out_;
  Channel& in_;
  Fd peer_doorbell_;
  std::array<Loan, kSlots> loans_;
  uint32_t lent_ = 0;
};

}  // namespace bps::shm

#include "transports/shm/segment.h"

#include <cstring>

#include "transports/poller.h"
#include "transports/pool.h"

// No wake-up is lost. A side that goes to sleep sets its flag and then looks for work. The other
// side adds work and then looks at the flag. With sequentially consistent atomics, at least one of
// them sees the other.

namespace bps::shm {
namespace {

constexpr size_t kSmall = 216;
// Of the free slots that lie in the peer's cache, this many are left for its own next messages.
constexpr int kLeftToPeer = 2;

bool take_flag(std::atomic<uint32_t>& flag) { return flag.load() != 0 && flag.exchange(0) != 0; }

}  // namespace

Segment::Segment(const Fd& memory, size_t side, Fd peer_doorbell)
    : mapping_(sizeof(Memory), &memory),
      memory_(*reinterpret_cast<Memory*>(mapping_.data())),
      out_(memory_.channels[side]),
      in_(memory_.channels[1 - side]),
      peer_doorbell_(std::move(peer_doorbell)) {
  static_assert(sizeof(Entry::small) == kSmall && std::atomic<SlotSet>::is_always_lock_free);
}

bool Segment::has_room(size_t size) const {
  return out_.written.load() - out_.read.load() < kEntries &&
         (size <= kSmall || ~memory_.busy_slots.load() != 0);
}

// A slot that this end has just read lies in its own cache. Writing to one that the peer has read
// must first fetch every line from the peer's cache, which takes up to three times as long.
std::optional<uint32_t> Segment::take_slot() {
  for (SlotSet busy = memory_.busy_slots.load(); ~busy != 0;) {
    SlotSet choice = ~busy & read_last_;
    if (choice == 0) {
      const SlotSet peers = ~busy & used_;
      const SlotSet unused = ~busy & ~used_;
      choice = unused == 0 || __builtin_popcountll(peers) > kLeftToPeer ? peers : unused;
    }
    const auto slot = static_cast<uint32_t>(__builtin_ctzll(choice));
    const SlotSet bit = SlotSet{1} << slot;
    if (!memory_.busy_slots.compare_exchange_weak(busy, busy | bit)) continue;
    used_ |= bit;
    read_last_ &= ~bit;
    return slot;
  }
  return std::nullopt;
}

bool Segment::write(const Label& label, const Buffer& payload, std::optional<uint32_t> board_slot) {
  const bool is_on_board =
      board_slot && payload.size() > kSmall && (board_slots_being_read() >> *board_slot & 1) == 0;
  if (!has_room(is_on_board ? 0 : payload.size())) return false;
  const uint32_t position = out_.written.load();
  Entry& entry = out_.ring[position % kEntries];
  entry.label = label;
  entry.size = static_cast<uint32_t>(payload.size());
  std::byte* target = entry.small.data();
  if (is_on_board) {
    entry.slot = kSlots + *board_slot;
    out_.board_slots_being_read.fetch_or(SlotSet{1} << *board_slot);
  } else if (payload.size() > kSmall) {
    const auto slot = take_slot();
    if (!slot) return false;
    entry.slot = *slot;
    target = memory_.slots[*slot].data();
  }
  if (!is_on_board && !payload.empty()) std::memcpy(target, payload.data(), payload.size());
  out_.written.store(position + 1);
  return true;
}

void Segment::wake_reader() {
  if (out_.written.load() != out_.read.load() && take_flag(out_.reader_asleep)) {
    ring(peer_doorbell_);
  }
}

bool Segment::readable() const { return in_.written.load() != in_.read.load(); }

bool Segment::needs_board() const {
  if (peers_board_) return false;
  const Entry& entry = in_.ring[in_.read.load() % kEntries];
  return entry.size > kSmall && entry.slot >= kSlots;
}

Buffer Segment::lend(uint32_t slot, std::byte* data, size_t size) {
  loans_[slot].segment = shared_from_this();
  loans_[slot].slot = slot;
  return {data, size, &loans_[slot]};
}

bool Segment::read(Pool& pool, Label& label, Buffer& payload) {
  const uint32_t position = in_.read.load();
  const Entry& entry = in_.ring[position % kEntries];
  const uint32_t size = entry.size;
  const uint32_t slot = entry.slot;
  label = entry.label;
  if (size <= kSmall) {
    payload = pool.copy(entry.small.data(), size);
  } else if (size > kMaxPayload || slot >= loans_.size() || loans_[slot].segment != nullptr) {
    return false;
  } else if (slot >= kSlots) {
    // Keeping this stops nothing, since a writer whose board is full does without.
    if (!peers_board_) return false;
    payload = lend(slot, peers_board_->data() + (slot - kSlots) * kMaxPayload, size);
  } else if (lent_ < kSlots / 4) {
    ++lent_;
    payload = lend(slot, memory_.slots[slot].data(), size);
  } else {
    // Each end lends a quarter of the slots at most, and then copies. The receiver may be holding
    // those until a later message arrives, which needs a free slot.
    payload = pool.copy(memory_.slots[slot].data(), size);
    free_slot(slot);
  }
  in_.read.store(position + 1);
  return true;
}

void Segment::wake_writer() {
  if (take_flag(in_.writer_blocked)) ring(peer_doorbell_);
}

void Segment::free_slot(uint32_t slot) {
  const SlotSet bit = SlotSet{1} << slot;
  used_ |= bit;
  read_last_ |= bit;
  memory_.busy_slots.fetch_and(~bit);
  wake_writer();
}

void Segment::Loan::returned() noexcept {
  const std::shared_ptr<Segment> owner = std::move(segment);
  if (slot >= kSlots) {
    owner->in_.board_slots_being_read.fetch_and(~(SlotSet{1} << (slot - kSlots)));
    return;
  }
  --owner->lent_;
  owner->free_slot(slot);
}

bool Segment::arm(const Buffer* blocked) {
  in_.reader_asleep.store(1);
  if (blocked != nullptr) out_.writer_blocked.store(1);
  return !readable() && (blocked == nullptr || !has_room(blocked->size()));
}

void Segment::disarm() { in_.reader_asleep.store(0, std::memory_order_relaxed); }

}  // namespace bps::shm

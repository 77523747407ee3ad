// RowMap, the hash map from an id to its record and its optimizer's state. One thread owns it.
//
// It is not a library's map for two reasons. A row costs at most 26 bytes beyond its values, where
// a flat map of ids alone costs up to 39. And its order is the same in every copy of a shard, so a
// scan can go on in another copy, and while rows come and go.
//
// The records lie side by side in *slots*. The index has 8 bytes for each: the slot, and 32 bits of
// the id's hash, its *tag*. The index is probed linearly, and is kept in the order of the tags.
#pragma once

#include <memory>
#include <vector>

#include "ps_core/tables/spec.h"

namespace bps {

// An array of items of one size. It grows in small blocks, so no item ever moves.
class Column {
 public:
  explicit Column(size_t item_bytes);
  size_t item_bytes() const { return item_bytes_; }
  std::byte* at(size_t index) const {
    return blocks_[index >> shift_].get() + (index & ((size_t{1} << shift_) - 1)) * item_bytes_;
  }
  void resize(size_t count);  // New items are not initialised.

 private:
  struct Free {
    void operator()(std::byte* block) const { ::operator delete(block); }
  };

  size_t item_bytes_;
  unsigned shift_ = 0;  // A block has 2^shift items.
  std::vector<std::unique_ptr<std::byte, Free>> blocks_;
};

class RowMap {
 public:
  static constexpr uint32_t kAbsent = UINT32_MAX;
  static constexpr uint64_t kEndOfTags = uint64_t{1} << 32;
  static constexpr size_t kMostOverhead = 32;  // In bytes for each row, with rounding.

  // The maps of different shards grow at different sizes, so that they never do so in one step.
  RowMap(size_t value_bytes, uint32_t shard);

  uint32_t size() const { return size_; }
  size_t bytes() const;
  size_t value_bytes() const { return value_bytes_; }
  size_t state_bytes() const { return states_.item_bytes(); }

  uint32_t find(int64_t id) const;  // Returns the slot, or kAbsent.
  uint32_t insert(int64_t id);      // The id must be absent. Only its state is set, to zeros.
  void erase(uint32_t slot);        // The last record moves into this slot.
  void reset_states(size_t bytes);  // Gives every row a state of that many zeros.

  int64_t id(uint32_t slot) const { return load<int64_t>(records_.at(slot)); }
  // The step that has last changed the row.
  uint32_t stamp(uint32_t slot) const { return load<uint32_t>(records_.at(slot) + kStampAt); }
  void set_stamp(uint32_t slot, uint32_t step) { store(records_.at(slot) + kStampAt, step); }
  std::byte* values(uint32_t slot) const { return records_.at(slot) + kValuesAt; }
  std::byte* state(uint32_t slot) const { return states_.at(slot); }

  // Call these two some time apart, and ahead of find(). They fetch its memory into the cache.
  void prefetch_index(int64_t id) const;
  void prefetch_record(int64_t id, bool with_state) const;

  // Appends the slots of about `count` rows whose tags are `tag` or above, in the order of the
  // tags. Returns the tag from which to go on.
  uint64_t scan(uint64_t tag, size_t count, std::vector<uint32_t>& slots) const;

 private:
  static constexpr size_t kStampAt = sizeof(int64_t);
  static constexpr size_t kValuesAt = kStampAt + sizeof(uint32_t);
  static constexpr uint64_t kEmpty = UINT64_MAX;

  static uint64_t tag_of(int64_t id) { return id_hash(id) & UINT32_MAX; }
  size_t home_of(uint64_t tag) const { return tag * homes_ >> 32; }
  size_t lower_bound(uint64_t tag) const;
  size_t entry_of(uint32_t slot) const;
  void grow();

  size_t value_bytes_;
  uint32_t size_ = 0;
  size_t homes_;
  // Each entry is tag << 32 | slot. Entries overflow past the last home, and the last one is empty.
  std::vector<uint64_t> index_;
  Column records_;
  Column states_{0};
};

// Calls `action(i)` for each i below `count`, and fetches the rows of later ids meanwhile.
template <typename IdAt, typename MapOf, typename Action>
void for_each_prefetched(size_t count, bool with_state, IdAt id_at, MapOf map_of, Action action) {
  constexpr size_t kLead = 8;
  for (size_t i = 0; i < count + 2 * kLead; ++i) {
    if (i < count) map_of(id_at(i)).prefetch_index(id_at(i));
    if (const size_t near = i - kLead; near < count) {
      map_of(id_at(near)).prefetch_record(id_at(near), with_state);
    }
    if (i >= 2 * kLead) action(i - 2 * kLead);
  }
}

}  // namespace bps

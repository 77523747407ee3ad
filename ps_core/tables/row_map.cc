#include "ps_core/tables/row_map.h"

#include <algorithm>

namespace bps {
namespace {

constexpr size_t kBlockBytes = size_t{64} << 10;
constexpr size_t kFewestHomes = 32;
constexpr size_t kOverflowEntries = 16;
// Ids that come in the order of a scan all have their homes at one end of a small index. So an
// entry this far from its home grows the index too, up to kMostHomesForARow homes for each row.
constexpr size_t kLongestProbe = 256;
constexpr size_t kMostHomesForARow = 1024;

void prefetch_bytes(const std::byte* data, size_t bytes) {
  constexpr size_t kLine = 64;
  bytes = std::min(bytes, 16 * kLine);  // The processor takes over in a longer row.
  for (size_t at = 0; at < bytes; at += kLine) __builtin_prefetch(data + at);
  __builtin_prefetch(data + bytes - 1);
  asm volatile("");  // GCC drops the calls of a function whose only effect is to prefetch.
}

}  // namespace

Column::Column(size_t item_bytes) : item_bytes_(item_bytes) {
  while (std::max<size_t>(item_bytes, 1) << (shift_ + 1) <= kBlockBytes) ++shift_;
}

void Column::resize(size_t count) {
  const size_t blocks = (count + (size_t{1} << shift_) - 1) >> shift_;
  while (blocks_.size() < blocks) {
    blocks_.emplace_back(static_cast<std::byte*>(::operator new(item_bytes_ << shift_)));
  }
  blocks_.resize(blocks);
}

RowMap::RowMap(size_t value_bytes, uint32_t shard)
    : value_bytes_(value_bytes),
      homes_(kFewestHomes + kFewestHomes * shard / (size_t{2} * kShards)),
      index_(homes_ + 1, kEmpty),
      records_(kValuesAt + (value_bytes + 3) / 4 * 4) {}

size_t RowMap::bytes() const {
  if (size_ == 0) return 0;
  return size_ * (records_.item_bytes() + state_bytes()) + index_.size() * sizeof(uint64_t);
}

size_t RowMap::lower_bound(uint64_t tag) const {
  size_t at = home_of(tag);
  while (index_[at] < tag << 32) ++at;
  return at;
}

uint32_t RowMap::find(int64_t wanted) const {
  const uint64_t tag = tag_of(wanted);
  for (size_t at = lower_bound(tag); index_[at] >> 32 == tag && index_[at] != kEmpty; ++at) {
    const auto slot = static_cast<uint32_t>(index_[at]);
    if (id(slot) == wanted) return slot;
  }
  return kAbsent;
}

// A probe often goes on into the next cache line.
void RowMap::prefetch_index(int64_t id) const {
  const size_t home = home_of(tag_of(id));
  const size_t entries = std::min<size_t>(4, index_.size() - home);
  prefetch_bytes(reinterpret_cast<const std::byte*>(&index_[home]), entries * sizeof(uint64_t));
}

void RowMap::prefetch_record(int64_t id, bool with_state) const {
  const uint64_t entry = index_[lower_bound(tag_of(id))];
  if (entry >> 32 != tag_of(id) || entry == kEmpty) return;
  const auto slot = static_cast<uint32_t>(entry);
  prefetch_bytes(records_.at(slot), records_.item_bytes());
  if (with_state && state_bytes() != 0) prefetch_bytes(states_.at(slot), state_bytes());
}

uint32_t RowMap::insert(int64_t id) {
  if (size_ == kAbsent / 2) throw std::bad_alloc();
  const uint64_t tag = tag_of(id);
  const bool is_crowded =
      lower_bound(tag) - home_of(tag) > kLongestProbe && homes_ < kMostHomesForARow * size_;
  if (size_ >= homes_ / 5 * 4 || (is_crowded && homes_ < kEndOfTags / 2)) grow();
  records_.resize(size_ + 1);
  states_.resize(size_ + 1);
  store(records_.at(size_), id);
  std::memset(states_.at(size_), 0, state_bytes());
  uint64_t moving = tag << 32 | size_;
  for (size_t at = lower_bound(tag); moving != kEmpty; ++at) std::swap(moving, index_[at]);
  if (index_.back() != kEmpty) index_.resize(index_.size() + kOverflowEntries, kEmpty);
  return size_++;
}

// The entries keep their order, so this is one pass that touches no record.
void RowMap::grow() {
  homes_ += homes_ / 3;
  std::vector<uint64_t> grown(homes_ + kOverflowEntries, kEmpty);
  size_t free = 0;
  for (const uint64_t entry : index_) {
    if (entry == kEmpty) continue;
    free = std::max(free, home_of(entry >> 32));
    grown[free++] = entry;
    if (free == grown.size()) grown.resize(free + kOverflowEntries, kEmpty);
  }
  index_ = std::move(grown);
}

size_t RowMap::entry_of(uint32_t slot) const {
  size_t at = lower_bound(tag_of(id(slot)));
  while (static_cast<uint32_t>(index_[at]) != slot) ++at;
  return at;
}

void RowMap::erase(uint32_t slot) {
  size_t hole = entry_of(slot);
  for (; index_[hole + 1] != kEmpty && home_of(index_[hole + 1] >> 32) <= hole; ++hole) {
    index_[hole] = index_[hole + 1];
  }
  index_[hole] = kEmpty;
  if (const uint32_t last = --size_; slot != last) {
    index_[entry_of(last)] -= last - slot;
    std::memcpy(records_.at(slot), records_.at(last), records_.item_bytes());
    std::memcpy(states_.at(slot), states_.at(last), state_bytes());
  }
  records_.resize(size_);
  states_.resize(size_);
}

void RowMap::reset_states(size_t bytes) {
  states_ = Column(bytes);
  states_.resize(size_);
  for (uint32_t slot = 0; slot < size_; ++slot) std::memset(states_.at(slot), 0, bytes);
}

uint64_t RowMap::scan(uint64_t tag, size_t count, std::vector<uint32_t>& slots) const {
  for (size_t at = lower_bound(tag); at < index_.size(); ++at) {
    if (index_[at] == kEmpty) continue;
    if (slots.size() >= count && index_[at] >> 32 != tag) return index_[at] >> 32;
    tag = index_[at] >> 32;
    slots.push_back(static_cast<uint32_t>(index_[at]));
  }
  return kEndOfTags;
}

}  // namespace bps

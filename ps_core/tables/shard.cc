#include "ps_core/tables/shard.h"

#include <algorithm>
#include <unordered_set>

#include "ps_core/kernels/sum.h"
#include "ps_core/tables/first_values.h"
#include "transports/erase_where.h"

namespace bps {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 10;
constexpr uint32_t kAbsent = RowMap::kAbsent;

// Where the four arrays of a piece begin.
struct PieceLayout {
  PieceLayout(size_t count, size_t value_bytes, size_t state_bytes)
      : stamps(ids + count * sizeof(int64_t)),
        values(stamps + count * sizeof(uint32_t)),
        states(values + count * value_bytes),
        end(states + count * state_bytes) {}

  size_t ids = sizeof(PieceHeader);
  size_t stamps, values, states, end;
};

}  // namespace

Shard::Shard(const TableSpec& spec, uint32_t number, uint32_t steps)
    : spec_(&spec),
      number_(number),
      steps_(steps),
      rows_(spec.row_bytes(), number),
      candidates_(sizeof(uint32_t), number) {}

// Expiry is decided here, at each use. When the sweep frees the memory makes no difference.
bool Shard::has_expired(const RowMap& map, uint32_t slot) const {
  return spec_->expire_after != 0 && uint64_t{map.stamp(slot)} + spec_->expire_after <= steps_;
}

uint32_t Shard::find(int64_t id) const {
  const uint32_t slot = rows_.find(id);
  return slot != kAbsent && has_expired(rows_, slot) ? kAbsent : slot;
}

uint32_t Shard::count() {
  if (spec_->expire_after != 0) {
    row_sweep_ = 0;
    sweep(rows_, row_sweep_, rows_.size());
  }
  return rows_.size();
}

// A change between two steps gets the stamp of the later step.
uint32_t Shard::find_to_change(RowMap& map, int64_t id) {
  const uint32_t slot = map.find(id);
  if (slot == kAbsent) return slot;
  if (has_expired(map, slot)) {
    erase(map, slot);
    return kAbsent;
  }
  // A later stamp shows that the undo log has this row already.
  if (!undo_logs_.empty() && map.stamp(slot) <= undo_logs_.back().steps + 1) log(map, id, slot);
  map.set_stamp(slot, steps_ + 1);
  return slot;
}

uint32_t Shard::insert(RowMap& map, int64_t id) {
  log(map, id, kAbsent);
  const uint32_t slot = map.insert(id);
  map.set_stamp(slot, steps_ + 1);
  return slot;
}

void Shard::erase(RowMap& map, uint32_t slot) {
  log(map, map.id(slot), slot);
  map.erase(slot);
}

std::byte* Shard::change(int64_t id, bool overwrites) {
  uint32_t slot = find_to_change(rows_, id);
  if (slot == kAbsent) {
    if (const uint32_t waiting = candidates_.find(id); waiting != kAbsent) {
      erase(candidates_, waiting);
    }
    slot = insert(rows_, id);
    if (!overwrites) write_first_value(*spec_, id, rows_.values(slot));
  }
  return rows_.values(slot);
}

void Shard::remove(int64_t id) {
  for (RowMap* map : {&rows_, &candidates_}) {
    if (const uint32_t slot = map->find(id); slot != kAbsent) erase(*map, slot);
  }
}

bool Shard::admits(int64_t id) {
  if (spec_->admit_after == 1) return true;
  uint32_t slot = find_to_change(candidates_, id);
  const uint32_t seen = 1 + (slot == kAbsent ? 0 : load<uint32_t>(candidates_.values(slot)));
  if (seen >= spec_->admit_after) {
    if (slot != kAbsent) erase(candidates_, slot);
    return true;
  }
  if (slot == kAbsent) slot = insert(candidates_, id);
  store(candidates_.values(slot), seen);
  return false;
}

// As with a new optimizer, another rule starts from an empty state.
void Shard::use_rule(Rule::Kind rule) {
  if (rule == rule_) return;
  if (rows_.state_bytes() != 0) {
    for (uint32_t slot = 0; slot < rows_.size(); ++slot) log(rows_, rows_.id(slot), slot);
  }
  rule_ = rule;
  rows_.reset_states(state_bytes(rule, spec_->width));
}

void Shard::update(const Rule& rule, int64_t id, float* gradient, std::vector<float>& widened) {
  uint32_t slot = find_to_change(rows_, id);
  if (slot == kAbsent) {
    if (!admits(id)) return;
    slot = insert(rows_, id);
    write_first_value(*spec_, id, rows_.values(slot));
  }
  std::byte* row = rows_.values(slot);
  auto* state = reinterpret_cast<float*>(rows_.state(slot));
  const uint32_t width = spec_->width;
  if (spec_->dtype == DType::kFloat32) {
    return update_row(rule, width, reinterpret_cast<float*>(row), state, gradient);
  }
  widened.resize(width);
  convert(spec_->dtype, row, DType::kFloat32, reinterpret_cast<std::byte*>(widened.data()), width);
  update_row(rule, width, widened.data(), state, gradient);
  const auto seed = static_cast<uint32_t>(scrambled(id_hash(id) + steps_));
  round_stochastically(widened.data(), width, seed, reinterpret_cast<uint16_t*>(row));
}

void Shard::step(const Rule& rule, const std::vector<int64_t>& ids, float* gradients) {
  use_rule(rule.kind);
  std::vector<float> widened;
  for_each_prefetched(
      ids.size(), /*with_state=*/true, [&](size_t i) { return ids[i]; },
      [this](int64_t) -> const RowMap& { return rows_; },
      [&](size_t i) { update(rule, ids[i], gradients + i * spec_->width, widened); });
  ++steps_;
  if (spec_->expire_after == 0) return;
  // At this pace, a row is freed about expire_after / 2 steps after it has expired, at the latest.
  sweep(rows_, row_sweep_, 2 * (rows_.size() / spec_->expire_after) + 1);
  sweep(candidates_, candidate_sweep_, 2 * (candidates_.size() / spec_->expire_after) + 1);
}

void Shard::sweep(RowMap& map, uint32_t& cursor, uint32_t slots) {
  for (slots = std::min(slots, map.size()); slots != 0; --slots) {
    if (cursor >= map.size()) cursor = 0;
    if (has_expired(map, cursor)) {
      erase(map, cursor);
    } else {
      ++cursor;
    }
  }
}

Buffer Shard::scan(const Scan& scan, Pool& pool) const {
  if (scan.cursor >= Scan::kEnd) throw Garbled();
  const bool of_candidates =
      scan.cursor < Scan::kRows && !scan.only_values && candidates_.size() != 0;
  const uint64_t first = of_candidates ? scan.cursor : std::max(scan.cursor, Scan::kRows);
  const RowMap& map = of_candidates ? candidates_ : rows_;
  const size_t value_bytes = map.value_bytes();
  const size_t state = scan.only_values ? 0 : map.state_bytes();
  const size_t row_bytes = PieceLayout(1, value_bytes, state).end - sizeof(PieceHeader);

  std::vector<uint32_t> slots;
  PieceHeader header;
  header.next = map.scan(first % Scan::kRows, std::max<size_t>(kPieceBytes / row_bytes, 1), slots);
  if (!of_candidates) header.next += Scan::kRows;
  const auto is_unwanted = [&](uint32_t slot) {
    return map.stamp(slot) <= scan.since || has_expired(map, slot);
  };
  erase_where(slots, is_unwanted);
  header.count = static_cast<uint32_t>(slots.size());
  header.rule = scan.only_values ? Rule::kSgd : rule_;
  header.has_candidates = of_candidates ? 1 : 0;

  const PieceLayout layout(slots.size(), value_bytes, state);
  if (layout.end + sizeof(ShardSet) > kMaxPayload) throw Garbled();  // Too many share a tag.
  Buffer piece = pool.take(layout.end);
  std::byte* out = piece.data();
  store(out, header);
  for (size_t i = 0; i < slots.size(); ++i) {
    store(out + layout.ids + i * sizeof(int64_t), map.id(slots[i]));
    store(out + layout.stamps + i * sizeof(uint32_t), map.stamp(slots[i]));
    std::memcpy(out + layout.values + i * value_bytes, map.values(slots[i]), value_bytes);
    std::memcpy(out + layout.states + i * state, map.state(slots[i]), state);
  }
  return piece;
}

void Shard::load_piece(const Buffer& piece) {
  if (piece.size() < sizeof(PieceHeader)) throw Garbled();
  const std::byte* in = piece.data();
  const auto header = load<PieceHeader>(in);
  if (header.rule > Rule::kFtrl || (header.rule != Rule::kSgd && !spec_->is_trainable())) {
    throw Garbled();
  }
  const bool of_candidates = header.has_candidates != 0;
  RowMap& map = of_candidates ? candidates_ : rows_;
  RowMap& other = of_candidates ? rows_ : candidates_;
  const size_t value_bytes = map.value_bytes();
  const size_t state = of_candidates ? 0 : state_bytes(header.rule, spec_->width);
  const PieceLayout layout(header.count, value_bytes, state);
  if (layout.end != piece.size()) throw Garbled();

  use_rule(header.rule);
  for (size_t i = 0; i < header.count; ++i) {
    const auto id = load<int64_t>(in + layout.ids + i * sizeof(int64_t));
    if (shard_of(id) != number_) throw Garbled();
    // A copy that is being filled has had gradients without the ids' past. So it may have made a
    // candidate of what is really a row, or the reverse.
    if (const uint32_t guess = other.find(id); guess != kAbsent) erase(other, guess);
    uint32_t slot = find_to_change(map, id);
    if (slot == kAbsent) slot = insert(map, id);
    map.set_stamp(slot, load<uint32_t>(in + layout.stamps + i * sizeof(uint32_t)));
    std::memcpy(map.values(slot), in + layout.values + i * value_bytes, value_bytes);
    std::memcpy(map.state(slot), in + layout.states + i * state, state);
  }
}

bool Shard::is_too_long(const UndoLog& undo_log) const {
  return undo_log.changes.size() > 2 * (undo_log.ids + id_count());
}

void Shard::log(const RowMap& map, int64_t id, uint32_t slot) {
  if (undo_logs_.empty()) return;
  UndoLog& latest = undo_logs_.back();
  if (is_too_long(latest)) compact(latest);
  Before before{id, 0, &map == &candidates_, {}};
  if (slot != kAbsent) {
    before.stamp = map.stamp(slot);
    before.bytes.reserve(map.value_bytes() + map.state_bytes());
    before.bytes.append(reinterpret_cast<const char*>(map.values(slot)), map.value_bytes());
    before.bytes.append(reinterpret_cast<const char*>(map.state(slot)), map.state_bytes());
  }
  latest.bytes += before.size();
  undo_bytes_ += before.size();
  latest.changes.push_back(std::move(before));
}

// An id is logged again whenever it comes or goes, but only its first entry is needed. Even that is
// not, if the id was absent and is so again. Finding this out at each change would slow every step.
void Shard::compact(UndoLog& undo_log) {
  std::unordered_set<int64_t> seen_rows, seen_candidates;
  for (Before& before : std::exchange(undo_log.changes, {})) {
    const RowMap& map = before.is_candidate ? candidates_ : rows_;
    const bool is_first =
        (before.is_candidate ? seen_candidates : seen_rows).insert(before.id).second;
    if (is_first && (!before.bytes.empty() || map.find(before.id) != kAbsent)) {
      undo_log.changes.push_back(std::move(before));
    } else {
      undo_log.bytes -= before.size();
      undo_bytes_ -= before.size();
    }
  }
}

void Shard::undo(const Before& before) {
  RowMap& map = before.is_candidate ? candidates_ : rows_;
  uint32_t slot = map.find(before.id);
  if (before.bytes.empty()) {
    if (slot != kAbsent) map.erase(slot);
    return;
  }
  if (slot == kAbsent) slot = map.insert(before.id);
  map.set_stamp(slot, before.stamp);
  std::memcpy(map.values(slot), before.bytes.data(), map.value_bytes());
  // The state of a later rule does not fit. An earlier entry then has the right one.
  if (before.bytes.size() == map.value_bytes() + map.state_bytes()) {
    std::memcpy(map.state(slot), before.bytes.data() + map.value_bytes(), map.state_bytes());
  }
}

void Shard::mark(uint32_t number) { undo_logs_.push_back({number, steps_, rule_, id_count()}); }

bool Shard::has_mark(uint32_t number) const {
  return std::any_of(undo_logs_.begin(), undo_logs_.end(),
                     [&](const UndoLog& one) { return one.number == number; });
}

void Shard::release_below(uint32_t number) {
  while (!undo_logs_.empty() && undo_logs_.front().number < number) {
    undo_bytes_ -= undo_logs_.front().bytes;
    undo_logs_.erase(undo_logs_.begin());
  }
}

void Shard::merge(uint32_t number) {
  const auto merged = std::find_if(undo_logs_.begin(), undo_logs_.end(),
                                   [&](const UndoLog& one) { return one.number == number; });
  if (merged == undo_logs_.end()) return;
  if (merged == undo_logs_.begin()) return release_below(number + 1);
  UndoLog& earlier = *std::prev(merged);
  std::move(merged->changes.begin(), merged->changes.end(), std::back_inserter(earlier.changes));
  earlier.bytes += merged->bytes;
  // Compacting goes by the ids that the shard has now, so they must not have changed since.
  const bool is_unchanged = std::all_of(std::next(merged), undo_logs_.end(),
                                        [](const UndoLog& later) { return later.changes.empty(); });
  if (is_unchanged && is_too_long(earlier)) compact(earlier);
  undo_logs_.erase(merged);
}

void Shard::rewind(uint32_t number) {
  while (has_mark(number)) {
    const UndoLog& last = undo_logs_.back();
    if (std::exchange(rule_, last.rule) != last.rule) {
      rows_.reset_states(state_bytes(rule_, spec_->width));
    }
    std::for_each(last.changes.rbegin(), last.changes.rend(),
                  [this](const Before& before) { undo(before); });
    steps_ = last.steps;
    undo_bytes_ -= last.bytes;
    undo_logs_.pop_back();
  }
  mark(number);
}

}  // namespace bps

#include "ps_core/coding/rows.h"

#include "ps_core/coding/large_buffer.h"
#include "ps_core/coding/mixing.h"
#include "ps_core/coding/result_memory.h"
#include "ps_core/coding/vectors.h"
#include "ps_core/kernels/sum.h"
#include "transports/van.h"

namespace bps {
namespace {

struct Row {
  int64_t id;
  const std::byte* values;
};

void list_rows(const std::byte* parcel, size_t size, size_t row_bytes, std::vector<Row>& rows) {
  const size_t count = size / (sizeof(int64_t) + row_bytes);
  const std::byte* values = parcel + count * sizeof(int64_t);
  for (size_t i = 0; i < count; ++i) {
    rows.push_back({load<int64_t>(parcel + i * sizeof(int64_t)), values + i * row_bytes});
  }
}

size_t checked_count(const Recipe& recipe, const Buffer& parcel) {
  const size_t each = sizeof(int64_t) + recipe.bytes();
  if (parcel.size() % each != 0) throw Garbled();
  for (uint64_t i = 0, earliest = 0; i < parcel.size() / each; ++i) {
    const auto id = load<uint64_t>(parcel.data() + i * sizeof(int64_t));
    if (id < earliest || id >= recipe.table_rows) throw Garbled();
    earliest = id + 1;
  }
  return parcel.size() / each;
}

void sort_by_id(std::vector<Row>& rows) {
  std::stable_sort(rows.begin(), rows.end(), [](Row a, Row b) { return a.id < b.id; });
}

// Partial sums of 16-bit numbers could overflow where the average does not.
bool divides_early(const Recipe& recipe) { return size_of(recipe.dtype) == 2; }

Buffer add_up(const Recipe& recipe, std::vector<Row>& rows, uint32_t divisor, Pool& pool) {
  sort_by_id(rows);
  size_t distinct = 0;
  for (size_t i = 0; i < rows.size(); ++i) distinct += i == 0 || rows[i].id != rows[i - 1].id;
  Buffer parcel = take_any(pool, distinct * (sizeof(int64_t) + recipe.bytes()));
  std::byte* id = parcel.data();
  Sum sum{recipe.dtype, nullptr, 0, id + distinct * sizeof(int64_t), recipe.elements};
  sum.divisor = divisor;
  const auto run = sum_kernels().front().run;
  std::vector<const std::byte*> inputs;
  for (size_t i = 0; i < rows.size(); ++i) {
    inputs.push_back(rows[i].values);
    if (i + 1 < rows.size() && rows[i + 1].id == rows[i].id) continue;
    store(std::exchange(id, id + sizeof(int64_t)), rows[i].id);
    sum.inputs = inputs.data();
    sum.input_count = inputs.size();
    run(sum);
    sum.output += recipe.bytes();
    inputs.clear();
  }
  return parcel;
}

}  // namespace

Buffer merge_rows(const Recipe& recipe, const std::vector<Buffer>& parcels, bool is_last,
                  Pool& pool) {
  if (parcels.size() == 1 && !is_last) return parcels[0];
  std::vector<Row> rows;
  for (const Buffer& parcel : parcels) {
    checked_count(recipe, parcel);
    list_rows(parcel.data(), parcel.size(), recipe.bytes(), rows);
  }
  return add_up(recipe, rows, is_last && !divides_early(recipe) ? recipe.divisor : 1, pool);
}

Rows::Rows(const std::vector<int64_t>& ids, const std::byte* values, size_t row_bytes)
    : row_bytes_(row_bytes) {
  own_.reserve(ids.size());
  for (const int64_t id : ids) {
    own_.push_back({mixed(1, static_cast<uint64_t>(id)), id, values + own_.size() * row_bytes});
  }
  std::sort(own_.begin(), own_.end(), [](const Own& a, const Own& b) {
    return std::tie(a.hash, a.values) < std::tie(b.hash, b.values);
  });
}

Buffer Rows::parcel(const Recipe& recipe, size_t offset, size_t size, size_t whole, double factor,
                    Pool& pool) const {
  const auto from = [&](size_t position) {
    __extension__ using Wide = unsigned __int128;
    return std::partition_point(own_.begin(), own_.end(), [&](const Own& own) {
      return static_cast<size_t>(Wide{own.hash} * whole >> 64) < position;
    });
  };
  std::vector<Row> rows;
  std::for_each(from(offset), from(offset + size),
                [&](const Own& own) { rows.push_back({own.id, own.values}); });
  Buffer parcel = add_up(recipe, rows, divides_early(recipe) ? recipe.divisor : 1, pool);
  if (factor != 1) {
    const size_t bytes = parcel.size() / (sizeof(int64_t) + row_bytes_) * row_bytes_;
    std::byte* values = parcel.data() + parcel.size() - bytes;
    scale(recipe.dtype, values, values, bytes, factor);
  }
  return parcel;
}

void Rows::make_room(size_t bytes) {
  room_ = take_result_memory(bytes);
  room_bytes_ = bytes;
}

void Rows::keep(const Recipe& recipe, const Buffer& result) {
  const size_t count = checked_count(recipe, result);
  std::unique_lock lock(mutex_);
  const size_t used = count_ * (sizeof(int64_t) + row_bytes_);
  if (result.size() > room_bytes_ - used) throw Garbled();
  results_.emplace_back(room_.get() + used, result.size());
  count_ += count;
  lock.unlock();
  std::copy_n(result.data(), result.size(), room_.get() + used);
}

void Rows::write_by_id(int64_t* ids, std::byte* values) {
  std::vector<Row> rows;
  rows.reserve(count_);
  for (const auto& [parcel, size] : results_) list_rows(parcel, size, row_bytes_, rows);
  sort_by_id(rows);
  for (const Row& row : rows) {
    *ids++ = row.id;
    values = std::copy_n(row.values, row_bytes_, values);
  }
  room_.reset();
  results_.clear();
  count_ = 0;
}

}  // namespace bps

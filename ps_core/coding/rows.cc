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

void list_rows(const std::byte* encoded, size_t size, size_t row_bytes, std::vector<Row>& rows) {
  const size_t count = size / (sizeof(int64_t) + row_bytes);
  const std::byte* values = encoded + count * sizeof(int64_t);
  for (size_t i = 0; i < count; ++i) {
    rows.push_back({load<int64_t>(encoded + i * sizeof(int64_t)), values + i * row_bytes});
  }
}

// Returns the number of rows in a peer's chunk, or throws Garbled unless its ids rise and fit.
size_t checked_count(const ChunkSpec& spec, const Buffer& encoded) {
  const size_t each = sizeof(int64_t) + spec.bytes();
  if (encoded.size() % each != 0) throw Garbled();
  for (uint64_t i = 0, earliest = 0; i < encoded.size() / each; ++i) {
    const auto id = load<uint64_t>(encoded.data() + i * sizeof(int64_t));
    if (id < earliest || id >= spec.table_rows) throw Garbled();
    earliest = id + 1;
  }
  return encoded.size() / each;
}

void sort_by_id(std::vector<Row>& rows) {
  std::stable_sort(rows.begin(), rows.end(), [](Row a, Row b) { return a.id < b.id; });
}

// Whether each rank divides its own rows for an average, in place of the server. A partial sum of
// 16-bit floats could overflow even if the average does not.
bool divides_early(const ChunkSpec& spec) { return is_16_bit_float(spec.dtype); }

// Returns an encoded chunk with the sum of the rows of each id, divided by `divisor`.
Buffer add_up(const ChunkSpec& spec, std::vector<Row>& rows, uint32_t divisor, Pool& pool) {
  sort_by_id(rows);
  size_t distinct = 0;
  for (size_t i = 0; i < rows.size(); ++i) distinct += i == 0 || rows[i].id != rows[i - 1].id;
  Buffer encoded = take_any_size(pool, distinct * (sizeof(int64_t) + spec.bytes()));
  std::byte* id = encoded.data();
  Sum sum{spec.dtype, nullptr, 0, id + distinct * sizeof(int64_t), spec.elements};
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
    sum.output += spec.bytes();
    inputs.clear();
  }
  return encoded;
}

}  // namespace

Buffer merge_rows(const ChunkSpec& spec, const std::vector<Buffer>& encoded_chunks, bool is_last,
                  Pool& pool) {
  if (encoded_chunks.size() == 1 && !is_last) return encoded_chunks[0];
  std::vector<Row> rows;
  for (const Buffer& encoded : encoded_chunks) {
    checked_count(spec, encoded);
    list_rows(encoded.data(), encoded.size(), spec.bytes(), rows);
  }
  return add_up(spec, rows, is_last && !divides_early(spec) ? spec.divisor : 1, pool);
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

Buffer Rows::encoded(const ChunkSpec& spec, size_t offset, size_t size, size_t whole, double factor,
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
  Buffer encoded = add_up(spec, rows, divides_early(spec) ? spec.divisor : 1, pool);
  if (factor != 1) {
    const size_t bytes = encoded.size() / (sizeof(int64_t) + row_bytes_) * row_bytes_;
    std::byte* values = encoded.data() + encoded.size() - bytes;
    scale(spec.dtype, values, values, bytes, factor);
  }
  return encoded;
}

void Rows::make_room(size_t bytes) {
  room_ = take_result_memory(bytes);
  room_bytes_ = bytes;
}

void Rows::keep(const ChunkSpec& spec, const Buffer& result) {
  const size_t count = checked_count(spec, result);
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
  for (const auto& [encoded, size] : results_) list_rows(encoded, size, row_bytes_, rows);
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

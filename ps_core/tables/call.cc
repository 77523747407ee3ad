#include "ps_core/tables/call.h"

#include <algorithm>

#include "ps_core/kernels/sum.h"
#include "ps_core/tables/first_values.h"
#include "transports/wire.h"

namespace bps {
namespace {

constexpr size_t kPartBytes = size_t{256} << 10;

}  // namespace

bool TableCall::only_reads() const {
  const TableRequest request = header.request;
  return request == TableRequest::kPull || request == TableRequest::kMeasure ||
         request == TableRequest::kCount || request == TableRequest::kScan;
}

bool TableCall::is_refresh() const {
  return header.request == TableRequest::kPull && header.detail != 0;
}

size_t TableCall::callers_row_bytes() const {
  return spec->is_trainable() ? spec->gradient_bytes() : spec->row_bytes();
}

size_t TableCall::sent_row_bytes() const {
  return header.request == TableRequest::kOffer ? callers_row_bytes() : spec->row_bytes();
}

bool TableCall::advance(CallCursor& cursor) const {
  const ShardSet& shards = routes[cursor.route].shards;
  for (; (cursor.shard = shards.next(cursor.shard)) < kShards; ++cursor.shard) {
    if (batch == nullptr) return true;
    if (batch->starts[cursor.shard] + cursor.offset < batch->starts[cursor.shard + 1]) return true;
    cursor.offset = 0;
  }
  return false;
}

CallPart TableCall::cut(CallCursor& cursor, Pool& pool, Buffer& payload) const {
  CallPart part{header, cursor.route, {}, 0};
  const TableRoute& route = routes[cursor.route];
  if (batch == nullptr) {
    cursor.shard = kShards;
    payload = pool.take(sizeof route.shards + body.size());
    store(payload.data(), route.shards);
    std::memcpy(payload.data() + sizeof route.shards, body.data(), body.size());
    part.cost = header.request == TableRequest::kScan ? kPartBytes : payload.size();
    return part;
  }
  const size_t each = sizeof(int64_t) + sent_row_bytes();
  const auto most = static_cast<uint32_t>(kPartBytes / each);
  uint32_t& count = part.header.count;
  while (count < most && advance(cursor)) {
    const uint32_t first = batch->starts[cursor.shard] + cursor.offset;
    const uint32_t taken = std::min(most - count, batch->starts[cursor.shard + 1] - first);
    part.ranges.emplace_back(first, taken);
    cursor.offset += taken;
    count += taken;
  }
  part.cost = count * each;
  payload = pool.take(input != nullptr ? part.cost : count * sizeof(int64_t));
  // Few rows are sent again, so a full window of such requests would leave the link idle.
  if (is_refresh()) part.cost /= 4;
  std::byte* to = payload.data();
  for (const auto& [first, taken] : part.ranges) {
    std::memcpy(to, &batch->ids[first], taken * sizeof(int64_t));
    to += taken * sizeof(int64_t);
  }
  if (input != nullptr) write_rows(part, to);
  return part;
}

void TableCall::write_rows(const CallPart& part, std::byte* to) const {
  for (const auto& [first, count] : part.ranges) {
    const std::byte* from = input + first * callers_row_bytes();
    if (sent_row_bytes() == callers_row_bytes()) {
      std::memcpy(to, from, count * sent_row_bytes());
    } else {
      convert(DType::kFloat32, from, spec->dtype, to, size_t{count} * spec->width);
    }
    to += count * sent_row_bytes();
  }
}

void TableCall::take_reply(const CallPart& part, const Buffer& payload) {
  if (batch == nullptr) {
    answers[part.route].assign(reinterpret_cast<const char*>(payload.data()), payload.size());
    return;
  }
  if (output == nullptr) return;
  if (payload.size() < part.header.count) throw Garbled();
  const std::byte* found = payload.data();
  const std::byte* next_row = found + part.header.count;
  const std::byte* end = payload.data() + payload.size();
  const size_t row_bytes = spec->row_bytes();
  const size_t output_bytes = callers_row_bytes();
  std::vector<float> first_value(row_bytes == output_bytes ? 0 : spec->width);
  for (const auto& [first, count] : part.ranges) {
    for (size_t i = first; i < first + count; ++i) {
      const auto what = load<Found>(found++);
      if (what == Found::kUnchanged && is_refresh()) continue;
      std::byte* to = output + i * output_bytes;
      const std::byte* row = next_row;
      if (what == Found::kAbsent) {
        auto* drawn = first_value.empty() ? to : reinterpret_cast<std::byte*>(first_value.data());
        write_first_value(*spec, batch->ids[i], drawn);
        row = drawn;
      } else if (what == Found::kFollows && row_bytes <= static_cast<size_t>(end - next_row)) {
        next_row += row_bytes;
      } else {
        throw Garbled();
      }
      if (row_bytes != output_bytes) {
        convert(spec->dtype, row, DType::kFloat32, to, spec->width);
      } else if (row != to) {
        std::memcpy(to, row, row_bytes);
      }
    }
  }
}

}  // namespace bps

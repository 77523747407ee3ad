#include "ps_core/tables/held_table.h"

#include <algorithm>

#include "ps_core/kernels/sum.h"

namespace bps {
namespace {

using Type = TableRequest;

bool waits_for_step(Type type) {
  return has_ids(type) || type == Type::kCount || type == Type::kScan || type == Type::kLoad ||
         type == Type::kMark;
}

int64_t id_in(const ReceivedRequest& request, size_t index) {
  return load<int64_t>(request.payload.data() + index * sizeof(int64_t));
}

// What follows the ShardSet.
Buffer body_of(const ReceivedRequest& request) {
  return request.payload.slice(sizeof(ShardSet), request.payload.size() - sizeof(ShardSet));
}

}  // namespace

HeldTable::HeldTable(TableSpec spec, HolderContext& context)
    : spec_(std::move(spec)), context_(context), ballots_(spec_.width) {
  shards_.reserve(kShards);
  for (uint32_t shard = 0; shard < kShards; ++shard) shards_.emplace_back(spec_, shard, 0);
}

void HeldTable::forget_ranks() {
  ballots_ = Ballots(spec_.width);
  parked_.clear();
}

// Checks the request's size, and returns the shards that it is about.
ShardSet HeldTable::check(const ReceivedRequest& request) const {
  const Type type = request.header.request;
  if ((type == Type::kOffer || type == Type::kVote) && !spec_.is_trainable()) throw Garbled();
  if (!has_ids(type)) {
    const auto shards = Reader(request.payload).get<ShardSet>();
    if (shards.next(0) == kShards) throw Garbled();
    return shards;
  }
  const size_t count = request.header.count;
  size_t row_bytes = type == Type::kOffer ? spec_.gradient_bytes() : spec_.row_bytes();
  if (type == Type::kPull || type == Type::kRemove) row_bytes = 0;
  if (request.payload.size() != count * (sizeof(int64_t) + row_bytes) ||
      count * (sizeof(Found) + spec_.row_bytes()) > kMaxPayload || count == 0) {
    throw Garbled();
  }
  ShardSet shards;
  for (size_t i = 0; i < count; ++i) shards.add(shard_of(id_in(request, i)));
  return shards;
}

bool HeldTable::has_reached(const ShardSet& shards, uint32_t step) const {
  bool has_reached = true;
  shards.for_each([&](uint32_t shard) { has_reached &= shards_[shard].steps() >= step; });
  return has_reached;
}

void HeldTable::on_request(ReceivedRequest request) {
  const ShardSet shards = check(request);
  const RequestHeader& header = request.header;
  if (header.request == Type::kVote) return on_vote(request, shards);
  if (header.request == Type::kOffer) {
    ballots_.offer(static_cast<uint32_t>(request.link->tag), header.detail, header.count,
                   request.payload);
    context_.reply(request);
    return take_steps(shards);
  }
  if (waits_for_step(header.request) && !has_reached(shards, header.step)) {
    return parked_.push_back({std::move(request), shards});
  }
  serve(request, shards);
}

void HeldTable::on_vote(const ReceivedRequest& request, const ShardSet& shards) {
  const auto vote = Reader(body_of(request)).get<Vote>();
  const RequestHeader& header = request.header;
  if (vote.voters == 0 || vote.rule.kind > Rule::kFtrl || header.step == 0 ||
      (!vote.starts.empty() && vote.starts.size() != kShards + 1)) {
    throw Garbled();
  }
  ballots_.vote(static_cast<uint32_t>(request.link->tag), header.detail, header.step, shards, vote);
  context_.reply(request);
  take_steps(shards);
}

// Parked requests are served after each single step, since a piece of a shard is valid only for
// the step at which it was scanned.
void HeldTable::take_steps(const ShardSet& shards) {
  for (bool has_stepped = true; std::exchange(has_stepped, false);) {
    shards.for_each([&](uint32_t number) {
      Shard& shard = shards_[number];
      MergedGradient& merged = context_.merged;
      if (const std::optional<Rule> rule = ballots_.take(number, shard.steps() + 1, merged)) {
        shard.step(*rule, merged.numbering.ids(), merged.rows.data());
        has_stepped = true;
      }
    });
    if (!has_stepped) return;
    note_memory();
    serve_parked();
  }
}

void HeldTable::serve_parked() {
  for (auto entry = parked_.begin(); entry != parked_.end();) {
    if (!has_reached(entry->shards, entry->request.header.step)) {
      ++entry;
      continue;
    }
    const Parked parked = std::move(*entry);
    entry = parked_.erase(entry);
    try {
      serve(parked.request, parked.shards);
    } catch (const Garbled&) {
      parked.request.link->close();
    }
  }
}

void HeldTable::serve(const ReceivedRequest& request, const ShardSet& shards) {
  const RequestHeader& header = request.header;
  switch (header.request) {
    case Type::kPull:
      return context_.reply(request, pull(request, header.detail));
    case Type::kMeasure:
    case Type::kCount:
    case Type::kScan:
      return context_.reply(request, answer(request, shards));
    default:
      break;
  }
  const size_t room = context_.budget.room();
  if (request.payload.size() * RowMap::kMostOverhead > room && growth_of(request) > room) {
    return context_.reply(request, {}, Refusal::kNoRoom);
  }
  const Refusal refusal = change(request, shards);
  note_memory();
  const bool wants_rows = has_ids(header.request) && header.detail == 1;
  context_.reply(request, wants_rows ? pull(request, 0) : Buffer(), refusal);
}

// Calls `action(shard, id, index)` for each id of the request.
template <typename Action>
void HeldTable::for_each_id(const ReceivedRequest& request, Action action) {
  const auto id_at = [&](size_t i) { return id_in(request, i); };
  for_each_prefetched(
      request.header.count, /*with_state=*/false, id_at,
      [this](int64_t id) -> const RowMap& { return shards_[shard_of(id)].rows(); },
      [&](size_t i) { action(shards_[shard_of(id_at(i))], id_at(i), i); });
}

// The rank has the rows whose stamps are below `known_steps`.
Buffer HeldTable::pull(const ReceivedRequest& request, uint32_t known_steps) {
  const size_t count = request.header.count;
  const size_t row_bytes = spec_.row_bytes();
  const Buffer reply = context_.pool.take(count * (sizeof(Found) + row_bytes));
  size_t size = count * sizeof(Found);
  for_each_id(request, [&](const Shard& shard, int64_t id, size_t i) {
    Found found = Found::kAbsent;
    if (const uint32_t slot = shard.find(id); slot != RowMap::kAbsent) {
      found = shard.rows().stamp(slot) < known_steps ? Found::kUnchanged : Found::kFollows;
      if (found == Found::kFollows) {
        std::memcpy(reply.data() + size, shard.rows().values(slot), row_bytes);
        size += row_bytes;
      }
    }
    store(reply.data() + i, found);
  });
  return reply.slice(0, size);
}

void HeldTable::write(const ReceivedRequest& request) {
  const Type type = request.header.request;
  const size_t row_bytes = spec_.row_bytes();
  const std::byte* rows = request.payload.data() + request.header.count * sizeof(int64_t);
  for_each_id(request, [&](Shard& shard, int64_t id, size_t i) {
    if (type == Type::kRemove) return shard.remove(id);
    if (type == Type::kSeed && shard.find(id) != RowMap::kAbsent) return;
    std::byte* row = shard.change(id, /*overwrites=*/type != Type::kAdd);
    const std::array<const std::byte*, 2> terms{row, rows + i * row_bytes};
    if (type == Type::kAdd) {
      sum_kernels().front().run({spec_.dtype, terms.data(), terms.size(), row, spec_.width});
    } else {
      std::memcpy(row, terms[1], row_bytes);
    }
  });
}

Buffer HeldTable::answer(const ReceivedRequest& request, const ShardSet& shards) {
  Reader body(body_of(request));
  if (request.header.request == Type::kScan) {
    return shards_[shards.next(0)].scan(body.get<Scan>(), context_.pool);
  }
  Writer answer;
  if (request.header.request == Type::kCount) {
    uint64_t rows = 0;
    shards.for_each([&](uint32_t shard) { rows += shards_[shard].count(); });
    note_memory();
    answer.put(rows);
  } else {
    const auto measure = body.get<Measure>();
    if (measure.offers.size() != measure.scales.size()) throw Garbled();
    shards.for_each(
        [&](uint32_t shard) { answer.put(ballots_.measure(shard, measure, context_.merged)); });
  }
  return answer.finish(context_.pool);
}

Refusal HeldTable::change(const ReceivedRequest& request, const ShardSet& shards) {
  const RequestHeader& header = request.header;
  Refusal refusal = Refusal::kNone;
  if (has_ids(header.request)) {
    write(request);
    return refusal;
  }
  shards.for_each([&](uint32_t number) {
    Shard& shard = shards_[number];
    switch (header.request) {
      case Type::kLoad:
        return shard.load_piece(body_of(request));
      case Type::kReset:
        shard = Shard(spec_, number, header.step);
        return;
      case Type::kMark:
        return shard.mark(header.detail);
      case Type::kRelease:
        return shard.release_below(header.detail);
      case Type::kMerge:
        return shard.merge(header.detail);
      case Type::kRewind:
        if (shard.has_mark(header.detail)) return shard.rewind(header.detail);
        refusal = Refusal::kNoMark;
        return;
      default:
        throw Garbled();
    }
  });
  return refusal;
}

// About how many bytes the request adds. The ranks have checked a step's growth before they vote.
size_t HeldTable::growth_of(const ReceivedRequest& request) {
  const Type type = request.header.request;
  if (type == Type::kLoad) return request.payload.size();
  if (!has_ids(type) || type == Type::kRemove) return 0;
  size_t bytes = 0;
  for_each_id(request, [&](const Shard& shard, int64_t id, size_t /*index*/) {
    if (shard.find(id) != RowMap::kAbsent) return;
    bytes += spec_.row_bytes() + shard.rows().state_bytes() + RowMap::kMostOverhead;
  });
  return bytes;
}

void HeldTable::note_memory() {
  TableUse use{spec_.name};
  for (const Shard& shard : shards_) {
    use.rows += shard.rows().size();
    use.bytes += shard.bytes();
  }
  context_.budget.note(this, use);
}

}  // namespace bps

#include "ps_core/exchange/aggregator.h"

#include "ps_core/thread.h"

namespace bps {

void Aggregator::on_push(const Header& header, Piece piece, Buffer output) {
  const Route route = Route::of(header);
  const ChunkKey chunk = ChunkKey::of(header);
  context_.expect_worker_host(piece.from);
  if (context_.topology.is_server(context_.self)) on_ack(piece.from, header);
  const double time = piece.arrived_at = now();
  piece.ranks = route.ranks_here;
  piece.wants_result = route.wants_result;
  const Lines lines = context_.packer.receive(piece.from, header, piece.payload);
  piece.payload = route.is_encoded ? lines.dense(context_.pool) : lines.values;
  if (!route.is_encoded && !lines.are_all()) piece.present = lines.present;
  // Another host may already have replayed the result that a lost server sent for this chunk.
  if (const auto known = replayed_.find(chunk); known != replayed_.end()) {
    const ReplayedResult& result = known->second;
    return reply(result.header, OutgoingChunk::as_received(result.header, result.payload),
                 {std::move(piece)}, time);
  }
  auto pushes = pushes_.add(chunk, route.hosts, std::move(piece));
  if (!pushes) return;
  OutgoingChunk result = reduce(header, *pushes, std::move(output));
  const size_t bytes = result.lines().values.size();
  reply(header, std::move(result), *pushes, time);
  if (Journal& journal = context_.operation_table.journal();
      journal.state() >= Journal::State::kOpen) {
    journal.add_chunk(context_.where.io_thread, chunk.flow, time, now(), bytes);
  }
}

OutgoingChunk Aggregator::reduce(const Header& header, Pieces& pieces, Buffer output) {
  if (Route::of(header).is_encoded) {
    const auto spec = spec_of(pieces);
    const Buffer result = context_.handlers.across_hosts(*spec, take_payloads(pieces));
    return OutgoingChunk::of_encoded(result, *spec, context_.pool);
  }
  const std::optional<Runs> present = align(header, pieces);
  if (present) output = Buffer();
  const auto chunk_of = [&](const Buffer& values) {
    return OutgoingChunk(present ? Lines{*present, values} : Lines::all_of(values), header.dtype);
  };
  // A division by anything but a power of two fills the low bits, which the plane code would have
  // saved. So a host that gets the code gets the sum, and divides it to the same bits itself.
  const uint32_t divisor = context_.reducer.divisor_of(header, pieces);
  const auto gets_code = [this](const Piece& push) { return context_.packer.codes_for(push.from); };
  if (header.dtype != DType::kFloat32 || (divisor & (divisor - 1)) == 0 ||
      std::none_of(pieces.begin(), pieces.end(), gets_code)) {
    return chunk_of(context_.reducer.across_hosts(header, pieces, std::move(output)));
  }
  Header undivided = header;
  undivided.op = Op::kSum;
  const Buffer sum = context_.reducer.across_hosts(undivided, pieces);
  if (output.size() != sum.size()) output = context_.pool.take(sum.size());
  divide(header.dtype, sum.data(), output.data(), sum.size(), divisor);
  OutgoingChunk average = chunk_of(output);
  average.code_as_sum(sum, divisor);
  return average;
}

// Each piece gets zeros for the lines that only other pieces have. Then the usual kernel combines
// the pieces, so the result has the same bits as a dense one.
std::optional<Runs> Aggregator::align(const Header& header, Pieces& pieces) {
  std::optional<Runs> present;
  bool has_dense_piece = false;
  for (const Piece& piece : pieces) {
    if (!piece.present) {
      has_dense_piece |= !piece.payload.empty();
    } else if (present) {
      present->add(*piece.present);
    } else {
      present = piece.present;
    }
  }
  if (!present) return std::nullopt;
  if (Reducer::widens(header)) throw Garbled();
  const bool stays_sparse = !has_dense_piece && present->are_worthwhile();
  if (!stays_sparse) present = Runs::all(present->dense_bytes);
  for (Piece& piece : pieces) {
    if (!piece.present) continue;
    piece.payload = Lines{*piece.present, piece.payload}.widened(*present, context_.pool);
  }
  return stays_sparse ? present : std::nullopt;
}

void Aggregator::reply(Header header, OutgoingChunk result, const Pieces& pushes, double time) {
  header.message = Message::kResult;
  const bool is_spare = context_.topology.is_server(context_.self);
  if (is_spare) {
    for (const uint32_t silent : ack_tracker_.add_result(pushes)) {
      context_.mesh.send(silent, {Message::kAckRequest});
    }
  }
  OutgoingChunk nothing;
  for (const Piece& push : pushes) {
    SiteResult{static_cast<uint64_t>((time - push.arrived_at) * 1e9)}.write(header);
    if (is_spare) header.ack_count = ack_tracker_.settled(push.from);
    context_.packer.send(push.from, header, push.wants_result ? result : nothing);
  }
}

void Aggregator::on_ack(uint32_t from, const Header& header) {
  ack_tracker_.note_ack_count(from, header.ack_count);
}

// A host that has the result pushes no piece, so the chunk can never be summed here. The replayed
// result answers the pieces that have arrived, and is kept for those that are still to come.
void Aggregator::on_replay_result(uint32_t from, const Header& header, Buffer payload) {
  context_.expect_worker_host(from);
  reply(header, OutgoingChunk::as_received(header, payload), pushes_.take(ChunkKey::of(header)),
        now());
  replayed_[ChunkKey::of(header)] = {header, std::move(payload), replays_done_[from] + 1};
}

// Drops the replayed results of every loss that all counterparts have finished replaying.
void Aggregator::on_replay_done(uint32_t from) {
  context_.expect_worker_host(from);
  uint64_t done_by_all = ++replays_done_[from];
  if (replays_done_.size() < counterpart_count_) return;
  for (const auto& [endpoint, losses] : replays_done_) done_by_all = std::min(done_by_all, losses);
  for (auto entry = replayed_.begin(); entry != replayed_.end();) {
    entry = entry->second.loss <= done_by_all ? replayed_.erase(entry) : std::next(entry);
  }
}

}  // namespace bps

#include "ps_core/data/aggregator.h"

#include "ps_core/coding/zero_runs.h"
#include "ps_core/thread.h"

namespace bps {

void Aggregator::on_push(const Header& header, Piece piece, Buffer output) {
  Route route = Route::of(header);
  post_.expect_host(piece.from);
  if (post_.topology.is_server(post_.self)) on_tally(piece.from, header);
  const double time = piece.arrived_at = now();
  piece.ranks = route.ranks_here;
  piece.wants_result = route.wants_result;
  piece.is_packed = route.form == Form::kPacked;
  if (const auto known = rescued_.find({header.id, header.chunk}); known != rescued_.end()) {
    return reply(known->second.header, known->second.payload, {std::move(piece)}, time);
  }
  auto pushes = pushes_.add(header, route.hosts, std::move(piece));
  if (!pushes) return;
  Buffer result;
  if (route.form == Form::kParcel) {
    const auto recipe = recipe_of(*pushes);
    result = post_.services.across_hosts(*recipe, take_payloads(*pushes));
  } else {
    result = sum_if_sparse(header, *pushes);
    route.form = result.empty() ? Form::kDense : Form::kPacked;
    if (result.empty()) result = post_.reducer.across_hosts(header, *pushes, std::move(output));
  }
  Header formed = header;
  route.write(formed);
  reply(formed, result, *pushes, time);
  if (Journal& journal = post_.ledger.journal(); journal.state() >= Journal::State::kOpen) {
    journal.add_chunk(post_.where.lane, header.id, time, now(), result.size());
  }
}

void Aggregator::reply(Header header, const Buffer& result, const Pieces& pushes, double time) {
  header.message = Message::kResult;
  const bool is_spare = post_.topology.is_server(post_.self);
  if (is_spare) {
    for (const uint32_t silent : tallies_.add(pushes))
      post_.mesh.send(silent, {Message::kAskTally});
  }
  for (const Piece& push : pushes) {
    header.extra = static_cast<uint64_t>((time - push.arrived_at) * 1e9);
    if (is_spare) header.tally = tallies_.settled(push.from);
    post_.mesh.send(push.from, header, push.wants_result ? result : Buffer());
  }
}

void Aggregator::on_tally(uint32_t from, const Header& header) {
  tallies_.note(from, header.tally);
}

// The host that has the result pushes no piece, so the others' would wait for ever.
void Aggregator::on_rescue(uint32_t from, const Header& header, Buffer payload) {
  post_.expect_host(from);
  reply(header, payload, pushes_.take(header), now());
  rescued_[{header.id, header.chunk}] = {header, std::move(payload), redone_[from] + 1};
}

void Aggregator::on_redone(uint32_t from) {
  post_.expect_host(from);
  uint64_t by_all = ++redone_[from];
  if (redone_.size() < counterparts_) return;
  for (const auto& [endpoint, losses] : redone_) by_all = std::min(by_all, losses);
  for (auto entry = rescued_.begin(); entry != rescued_.end();) {
    entry = entry->second.loss <= by_all ? rescued_.erase(entry) : std::next(entry);
  }
}

// Each piece gets zeros for the lines that only others have, and the usual kernel adds them up. So
// the bits are those of a dense sum.
Buffer Aggregator::sum_if_sparse(const Header& header, Pieces& pieces) {
  std::vector<Packed> packed;
  for (const Piece& piece : pieces) {
    if (piece.is_packed) packed.push_back(Packed::read(piece.payload));
  }
  if (packed.empty()) return {};
  if (header.op == Op::kCopy || Reducer::widens(header)) throw Garbled();
  Runs present = packed[0].present;
  for (size_t i = 1; i < packed.size(); ++i) present.add(packed[i].present);
  const bool is_sparse = packed.size() == pieces.size() && present.is_worth_packing();
  if (!is_sparse) present = Runs::all(present.dense_bytes);
  const size_t bytes = present.value_bytes();
  auto next = packed.begin();
  for (Piece& piece : pieces) {
    if (!piece.is_packed) continue;
    piece.payload = post_.pool.take(bytes);
    (next++)->widen(present, piece.payload.data());
  }
  if (!is_sparse) return {};
  Buffer result = present.start(post_.pool);
  post_.reducer.across_hosts(header, pieces, result.slice(result.size() - bytes, bytes));
  return result;
}

}  // namespace bps

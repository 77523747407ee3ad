#include "ps_core/data/aggregator.h"

#include "ps_core/coding/zero_runs.h"
#include "ps_core/thread.h"

namespace bps {

void Aggregator::on_push(const Header& header, Piece piece, Buffer output) {
  Route route = Route::of(header);
  post_.expect_host(piece.from);
  if (route.meeting_point != post_.self) throw Garbled();
  const double time = piece.arrived_at = now();
  piece.ranks = route.ranks_here;
  piece.wants_result = route.wants_result;
  piece.is_packed = route.form == Form::kPacked;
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
  Header reply = header.as(Message::kResult);
  route.write(reply);
  for (const Piece& push : *pushes) {
    reply.extra = static_cast<uint64_t>((time - push.arrived_at) * 1e9);
    post_.mesh.send(push.from, reply, push.wants_result ? result : Buffer());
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

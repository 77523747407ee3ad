#include "ps_core/data/relay.h"

#include "ps_core/coding/zero_runs.h"

namespace bps {
namespace {

// In a result's detail, for the ranks' windows.
Header with_density(Header result, size_t on_the_link, size_t dense) {
  result.detail = static_cast<uint8_t>(dense == 0 ? kDense : kDense * on_the_link / dense);
  return result;
}

}  // namespace

void Relay::on_part(const Header& header, Piece piece) {
  const Route route = Route::of(header);
  post_.expect_neighbour(piece.from);
  piece.wants_result = route.wants_result;
  auto parts = parts_.add(header, route.ranks_here, std::move(piece));
  if (!parts) return;
  if (route.form == Form::kParcel) return push_parcel(header, std::move(*parts));
  const Buffer partial = post_.reducer.on_host(header, *parts, own_.output_for(header));
  if (route.hosts != 1) return push(header, std::move(*parts), partial);
  Header result = header;
  result.extra = 0;
  hand_round(with_density(result, 0, 0), *parts, partial);
}

void Relay::push(const Header& header, Pieces parts, const Buffer& partial) {
  bool wanted = false;
  for (Piece& part : parts) {
    wanted |= part.wants_result;
    part.payload = Buffer();
  }
  const bool is_copy = header.op == Op::kCopy;
  const bool keep = wanted && is_copy && !partial.empty();
  const Buffer packed = is_copy || Reducer::widens(header) ? Buffer() : pack(partial, post_.pool);
  Route route = Route::of(header);
  route.wants_result = wanted && !keep;
  route.form = packed.empty() ? Form::kDense : Form::kPacked;
  Header onward = header.as(Message::kPush);
  route.write(onward);
  pushed_.emplace(ChunkKey{header.id, header.chunk},
                  Pushed{std::move(parts), keep ? partial : Buffer(), partial.data(),
                         partial.size(), packed.empty() ? partial.size() : packed.size()});
  post_.mesh.send(route.meeting_point, onward, packed.empty() ? partial : packed);
}

void Relay::push_parcel(const Header& header, Pieces parts) {
  const auto recipe = recipe_of(parts);
  Buffer parcel = post_.services.on_host(*recipe, take_payloads(parts));
  if (recipe->ends_on_host()) return hand_round(header, parts, parcel);
  pushed_.emplace(ChunkKey{header.id, header.chunk}, Pushed{std::move(parts), Buffer()});
  post_.send(Route::of(header).meeting_point, header.as(Message::kPush), *recipe,
             std::move(parcel));
}

void Relay::on_result(const Header& header, const Buffer& payload) {
  const auto entry = pushed_.extract({header.id, header.chunk});
  if (entry.empty()) throw Garbled();
  const Pushed& pushed = entry.mapped();
  if (Route::of(header).form != Form::kPacked || payload.empty()) {
    const size_t carried = payload.empty() ? pushed.sent_bytes : pushed.dense_bytes;
    return hand_round(with_density(header, carried, pushed.dense_bytes), pushed.parts,
                      pushed.kept.empty() ? payload : pushed.kept);
  }
  const Packed sum = Packed::read(payload);
  if (sum.present.dense_bytes != pushed.dense_bytes) throw Garbled();
  Buffer dense = own_.output_for(header);
  if (dense.size() != pushed.dense_bytes) dense = post_.pool.take(pushed.dense_bytes);
  // Where the sum has no line, this host's piece had none. That may still lie in the output.
  const bool has_zeros = dense.slab() == nullptr && dense.data() == pushed.address;
  sum.widen(Runs::all(dense.size()), dense.data(), has_zeros);
  hand_round(with_density(header, payload.size(), dense.size()), pushed.parts, dense);
}

void Relay::hand_round(const Header& result, const Pieces& parts, const Buffer& payload) {
  for (const Piece& part : parts) {
    Buffer given = part.wants_result ? payload : Buffer();
    if (part.from == post_.self) {
      own_.on_result(result, given);
    } else {
      post_.mesh.send(part.from, result.as(Message::kHostResult), std::move(given));
    }
  }
}

}  // namespace bps

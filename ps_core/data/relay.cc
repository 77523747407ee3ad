#include "ps_core/data/relay.h"

#include "ps_core/coding/zero_runs.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

// In a result's detail, for the ranks' windows.
Header with_density(Header result, size_t on_the_link, size_t dense) {
  result.detail =
      static_cast<uint8_t>(dense == 0 ? kFullDensity : kFullDensity * on_the_link / dense);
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
  const Buffer& piece = packed.empty() ? partial : packed;
  Pushed pushed{std::move(parts), onward, {}, piece, piece.size(), partial.size(), partial.data()};
  if (keep) pushed.kept = partial;
  send(pushed_[{header.id, header.chunk}] = std::move(pushed));
}

void Relay::push_parcel(const Header& header, Pieces parts) {
  const auto recipe = recipe_of(parts);
  const Recipe onward = post_.services.compressor().for_server(*recipe);
  Buffer parcel = post_.services.on_host(*recipe, take_payloads(parts));
  if (recipe->ends_on_host()) return hand_round(header, parts, parcel);
  send(pushed_[{header.id, header.chunk}] = {std::move(parts), header.as(Message::kPush), onward,
                                             std::move(parcel)});
}

uint32_t Relay::substitute_for(const Pushed& pushed) const {
  const std::optional<Recipe>& recipe = pushed.recipe;
  return post_.spares.substitute(pushed.header.stripe,
                                 recipe && recipe->has_slot()
                                     ? mixed(recipe->slot.tensor, recipe->slot.partition)
                                     : mixed(pushed.header.id, pushed.header.chunk));
}

void Relay::send(Pushed& pushed) {
  Header header = pushed.header;
  pushed.sent_at = now();
  pushed.server = Route::of(header).meeting_point;
  if (!post_.spares.serves(pushed.server, header.epoch)) pushed.server = substitute_for(pushed);
  Buffer piece = std::exchange(pushed.piece, {});
  if (post_.topology.is_server(pushed.server)) {
    pushed.piece = piece;
    header.tally = custody_.tally(pushed.server);
    if (pushed.recipe) custody_.note_access(pushed.server, *pushed.recipe);
  }
  if (pushed.recipe) return post_.send(pushed.server, header, *pushed.recipe, std::move(piece));
  post_.mesh.send(pushed.server, header, std::move(piece));
}

void Relay::on_tally_asked(uint32_t from) {
  Header answer{Message::kTally};
  answer.tally = custody_.tally(from);
  post_.mesh.send(from, answer);
}

void Relay::on_server_lost(const ServerChange& change) {
  const uint32_t site = post_.topology.site_of(change.seat);
  const Site& lost = post_.topology.sites()[site];
  for (uint32_t i = 0; i < lost.endpoints(); ++i) {
    if (!custody_.holds_weights(lost.first_endpoint + i)) continue;
    throw Failure(Cause::kPeerLost,
                  change.server.name() +
                      " is lost, and with it its part of the weights of asynchronous training. "
                      "Check its log, and start again from a checkpoint.");
  }
  for (uint32_t i = 0; i < lost.endpoints(); ++i) {
    for (Custody::Result& result : custody_.release(lost.first_endpoint + i)) {
      post_.mesh.send(result.substitute, result.header.as(Message::kRescue),
                      std::move(result.payload));
    }
  }
  for (auto& [key, pushed] : pushed_) {
    if (post_.site_of(pushed.server) == site) send(pushed);
  }
  for (const uint32_t host : post_.counterparts()) post_.mesh.send(host, {Message::kRedone});
}

void Relay::on_result(uint32_t from, const Header& header, const Buffer& payload) {
  const auto entry = pushed_.extract({header.id, header.chunk});
  if (entry.empty() || entry.mapped().server != from) throw Garbled();
  const Pushed& pushed = entry.mapped();
  post_.mesh.note_transit(from, now() - pushed.sent_at - static_cast<double>(header.extra) / 1e9);
  if (post_.topology.is_server(from))
    custody_.keep(from, {header, payload, substitute_for(pushed)});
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

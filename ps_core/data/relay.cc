#include "ps_core/data/relay.h"

namespace bps {

void Relay::on_part(uint32_t from, const Header& header, Buffer payload) {
  Route route = Route::of(header);
  post_.expect_neighbour(from);
  auto parts =
      parts_.add(header, route.ranks_here, {from, std::move(payload), 1, route.wants_result});
  if (!parts) return;
  Buffer partial = post_.reducer.on_host(header, *parts, own_.output_for(header));
  bool wanted = false;
  for (Piece& part : *parts) {
    wanted |= part.wants_result;
    part.payload = Buffer();
  }
  Header onward = header.as(Message::kPush);
  if (route.hosts == 1) {
    onward.extra = 0;
    return hand_round(onward, *parts, partial);
  }
  const bool keep = wanted && header.op == Op::kCopy && !partial.empty();
  route.wants_result = wanted && !keep;
  route.write(onward);
  pushed_.emplace(ChunkKey{header.id, header.chunk},
                  Pushed{std::move(*parts), keep ? partial : Buffer()});
  post_.mesh.send(route.meeting_point, onward, std::move(partial));
}

void Relay::on_result(const Header& header, const Buffer& payload) {
  const auto entry = pushed_.extract({header.id, header.chunk});
  if (entry.empty()) throw Garbled();
  const Pushed& pushed = entry.mapped();
  hand_round(header, pushed.parts, pushed.kept.empty() ? payload : pushed.kept);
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

#include "ps_core/data/aggregator.h"

#include "ps_core/thread.h"

namespace bps {

void Aggregator::on_push(uint32_t from, const Header& header, Buffer payload, Buffer output) {
  const Route route = Route::of(header);
  post_.expect_host(from);
  if (route.meeting_point != post_.self) throw Garbled();
  const double time = now();
  const auto pushes = pushes_.add(
      header, route.hosts, {from, std::move(payload), route.ranks_here, route.wants_result, time});
  if (!pushes) return;
  const Buffer result = post_.reducer.across_hosts(header, *pushes, std::move(output));
  Header reply = header.as(Message::kResult);
  for (const Piece& push : *pushes) {
    reply.extra = static_cast<uint64_t>((time - push.arrived_at) * 1e9);
    post_.mesh.send(push.from, reply, push.wants_result ? result : Buffer());
  }
}

}  // namespace bps

#include "ps_core/data/aggregator.h"

#include "ps_core/thread.h"

namespace bps {

Aggregator::Aggregator(Post& post) : post_(post), pushes_(post.topology.hosts()) {}

void Aggregator::on_push(uint32_t from, const Header& header, Buffer payload, Buffer output) {
  const auto stripe = static_cast<uint32_t>(header.extra);
  if (post_.site.owner(stripe) != post_.self) throw Garbled();
  const double time = now();
  const auto pushes =
      pushes_.add({header.id, header.chunk}, post_.host_of(from), {std::move(payload), time});
  if (!pushes) return;
  std::vector<Buffer> pieces;
  pieces.reserve(pushes->size());
  for (const Push& push : *pushes) pieces.push_back(push.payload);
  const Buffer result =
      post_.reducer.across_hosts(header.kind, header.dtype, pieces, std::move(output));
  Header reply = header.as(Message::kResult);
  for (uint32_t host = 0; host < pieces.size(); ++host) {
    const bool has_it = header.kind == Kind::kBroadcast && !pieces[host].empty();
    reply.extra = static_cast<uint64_t>((time - (*pushes)[host].arrived_at) * 1e9);
    post_.mesh.send(post_.topology.sites()[host].owner(stripe), reply, has_it ? Buffer() : result);
  }
}

}  // namespace bps

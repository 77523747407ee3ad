#include "ps_core/data/aggregator.h"

namespace bps {

Aggregator::Aggregator(Post& post) : post_(post), pushes_(post.topology.hosts()) {}

void Aggregator::on_push(uint32_t from, const Header& header, Buffer payload, Buffer output) {
  const auto stripe = static_cast<uint32_t>(header.extra);
  if (post_.site.owner(stripe) != post_.self) throw Garbled();
  const auto pieces =
      pushes_.add({header.id, header.chunk}, post_.host_of(from), std::move(payload));
  if (!pieces) return;
  const Buffer result =
      post_.reducer.across_hosts(header.kind, header.dtype, *pieces, std::move(output));
  for (uint32_t host = 0; host < pieces->size(); ++host) {
    const bool has_it = header.kind == Kind::kBroadcast && !(*pieces)[host].empty();
    post_.mesh.send(post_.topology.sites()[host].owner(stripe), header.as(Message::kResult),
                    has_it ? Buffer() : result);
  }
}

}  // namespace bps

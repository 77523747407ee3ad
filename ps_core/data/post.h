// What the parts of one endpoint have in common. All of it belongs to the lane's thread, but for
// the ledger, which has a lock, and the topology, which never changes.
#pragma once

#include "ps_core/coding/services.h"
#include "ps_core/data/ledger.h"
#include "ps_core/data/mesh.h"
#include "ps_core/data/reducer.h"
#include "ps_core/data/spares.h"
#include "transports/wire.h"

namespace bps {

struct Post {
  const Topology& topology;
  const uint32_t self;
  Mesh& mesh;
  Pool& pool;
  Ledger& ledger;

  const Endpoint& where = topology.endpoints()[self];
  const Site& site = topology.sites()[where.site];
  const int32_t rank = topology.member_at(self).rank;
  Reducer reducer{topology, pool};
  Services services{pool};
  Spares spares{topology};

  void send(uint32_t endpoint, const Header& header, const Recipe& recipe, Buffer parcel) const {
    mesh.send(endpoint, {Message::kRecipe}, Writer(recipe).finish(pool));
    mesh.send(endpoint, header, std::move(parcel));
  }

  // This one, and those of the other hosts that it has links to.
  std::vector<uint32_t> counterparts() const {
    std::vector<uint32_t> found{self};
    for (const uint32_t peer : topology.peers_of(self)) {
      if (site_of(peer) != where.site && !topology.is_server(peer)) found.push_back(peer);
    }
    return found;
  }

  uint32_t site_of(uint32_t endpoint) const { return topology.endpoints()[endpoint].site; }
  // Who may contribute at each level.
  void expect_neighbour(uint32_t endpoint) const {
    if (site_of(endpoint) != where.site) throw Garbled();
  }
  void expect_host(uint32_t endpoint) const {
    if (topology.is_server(endpoint)) throw Garbled();
  }
};

}  // namespace bps

// What the parts of one endpoint have in common. All of it belongs to the lane's thread, but for
// the ledger, which has a lock, and the topology, which never changes.
#pragma once

#include "ps_core/data/ledger.h"
#include "ps_core/data/mesh.h"
#include "ps_core/data/reducer.h"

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

  // A sender's number among those who contribute at each level.
  uint32_t position_of(uint32_t endpoint) const {
    if (topology.endpoints()[endpoint].site != where.site) throw Garbled();
    return topology.endpoints()[endpoint].position;
  }
  uint32_t host_of(uint32_t endpoint) const {
    if (topology.endpoints()[endpoint].site >= topology.hosts()) throw Garbled();
    return topology.endpoints()[endpoint].site;
  }
};

}  // namespace bps

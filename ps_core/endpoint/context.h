// An endpoint's context: what its matcher, relay, aggregator and other parts have in common.
//
// The endpoint's I/O thread owns all of it, with two exceptions. The operation table is shared and
// has a lock. The topology is shared and never changes.
#pragma once

#include "ps_core/coding/chunk_handlers.h"
#include "ps_core/endpoint/mesh.h"
#include "ps_core/endpoint/packer.h"
#include "ps_core/endpoint/reducer.h"
#include "ps_core/ops/operation_table.h"
#include "ps_core/topology/server_table.h"
#include "transports/wire.h"

namespace bps {

struct EndpointContext {
  const Topology& topology;
  const uint32_t self;  // This endpoint's number.
  Mesh& mesh;
  Pool& pool;
  OperationTable& operation_table;
  const Lossless lossless = Lossless::kAuto;

  const Endpoint& where = topology.endpoints()[self];
  const Site& site = topology.sites()[where.site];
  const int32_t rank = topology.member_at(self).rank;
  Reducer reducer{topology, pool};
  ChunkHandlers handlers{pool};
  Packer packer{mesh, pool, lossless};
  ServerTable servers{topology};

  // Call this just before sending a piece of an encoded chunk.
  void send_spec(uint32_t endpoint, const ChunkSpec& spec) const {
    mesh.send(endpoint, {Message::kChunkSpec}, Writer(spec).finish(pool));
  }

  // This endpoint, and the endpoints of other worker hosts that it has links to.
  std::vector<uint32_t> counterparts() const {
    std::vector<uint32_t> found{self};
    for (const uint32_t peer : topology.peers_of(self)) {
      if (site_of(peer) != where.site && !topology.is_server(peer)) found.push_back(peer);
    }
    return found;
  }

  uint32_t site_of(uint32_t endpoint) const { return topology.endpoints()[endpoint].site; }

  // These two throw Garbled for a message from a sender that has no business sending it.
  void expect_same_site(uint32_t sender) const {
    if (site_of(sender) != where.site) throw Garbled();
  }
  void expect_worker_host(uint32_t sender) const {
    if (topology.is_server(sender)) throw Garbled();
  }
};

}  // namespace bps

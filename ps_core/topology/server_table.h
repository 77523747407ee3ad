// The spare servers that are present, and the hosts that stand in for lost ones.
//
// The *server version* counts the replacements of servers in this generation. A plan records the
// version at which it was made.
//
// I/O threads hear of a loss or a replacement at different moments, yet all pieces of a chunk must
// reach the same endpoint. So a chunk is meant for the server that was in the roster at its plan's
// version, and never for a later replacement. If that server is lost, the chunk goes to a
// *substitute*: a worker host that is chosen from the chunk alone.
//
// Each I/O thread owns one table.
#pragma once

#include <algorithm>

#include "ps_core/topology/topology.h"

namespace bps {

class ServerTable {
 public:
  explicit ServerTable(const Topology& topology)
      : topology_(topology), entries_(topology.sites().size()) {}

  uint16_t server_version() const { return server_version_; }

  void apply(const ServerChange& change) {
    Entry& entry = entries_[topology_.site_of(change.roster_index)];
    entry.is_lost = change.kind == ServerChange::kLost;
    entry.since_version = change.server.server_version;
    server_version_ = std::max(server_version_, entry.since_version);
  }

  // Whether `endpoint` takes the chunks of a plan with that version. A host's always does.
  bool serves(uint32_t endpoint, uint16_t plan_version) const {
    const Entry& entry = entries_[topology_.endpoints()[endpoint].site];
    return !entry.is_lost && plan_version >= entry.since_version;
  }

  // The endpoint that sums a chunk whose server is lost.
  uint32_t substitute(uint32_t stripe, uint64_t chunk_hash) const {
    return topology_.sites()[chunk_hash % topology_.hosts()].owner(stripe);
  }

 private:
  struct Entry {
    bool is_lost = false;
    uint16_t since_version = 0;  // The version with which the site's latest server came.
  };

  const Topology& topology_;
  std::vector<Entry> entries_;  // By site.
  uint16_t server_version_ = 0;
};

}  // namespace bps

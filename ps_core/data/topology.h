// Where everything runs, as every member works it out from the roster.
//
// A site is the ranks of one host, or one server process. An endpoint is one lane of one process.
// Work is cut into stripes, and each site has one endpoint in charge of each stripe, so an endpoint
// talks only to its counterparts at other sites and to the same lane of its own host's ranks.
#pragma once

#include <vector>

#include "ps_core/member.h"

namespace bps {

struct Site {
  std::vector<uint32_t> members;  // In rank order.
  uint32_t lanes = 0;             // Of each member.
  uint32_t first_endpoint = 0;
  // For a server, its part of its machine's link: 0 beside a worker, whose ranks serve themselves.
  double link_share = 0;

  uint32_t size() const { return static_cast<uint32_t>(members.size()); }
  uint32_t endpoints() const { return size() * lanes; }
  uint32_t endpoint(uint32_t position, uint32_t lane) const {
    return first_endpoint + lane * size() + position;
  }
  uint32_t owner(uint32_t stripe) const { return first_endpoint + stripe % endpoints(); }
  uint32_t lane(uint32_t stripe) const { return stripe % endpoints() / size(); }
};

struct Endpoint {
  uint32_t site;
  uint32_t position;  // Of its member in the site.
  uint32_t lane;
};

class Topology {
 public:
  Topology(Roster roster, bool shared_memory);

  uint64_t job() const { return roster_.job; }
  uint32_t generation() const { return roster_.generation; }
  uint32_t ranks() const { return ranks_; }
  uint32_t hosts() const { return hosts_; }  // The first sites. Servers follow.
  uint32_t stripes() const { return stripes_; }

  const std::vector<Site>& sites() const { return sites_; }
  const std::vector<Endpoint>& endpoints() const { return endpoints_; }
  uint32_t site_of(uint32_t member) const { return site_of_[member]; }
  uint32_t endpoint_of(uint32_t member, uint32_t lane) const;
  uint32_t seat_of(uint32_t endpoint) const;  // Its member's place in the roster.
  const Member& member_at(uint32_t endpoint) const { return roster_.members[seat_of(endpoint)]; }
  bool is_server(uint32_t endpoint) const { return endpoints_[endpoint].site >= hosts_; }
  // One of the stripes that this rank is in charge of on its host.
  uint32_t stripe_of(uint32_t rank, uint64_t turn) const;

  std::vector<uint32_t> peers_of(uint32_t endpoint) const;
  // `member` has the other endpoint. It may be a replacement, which the roster does not know.
  bool share_memory(uint32_t endpoint, uint32_t other, const Member& member) const;

 private:
  void form_sites();
  void weigh_servers();

  Roster roster_;
  bool shared_memory_;
  uint32_t ranks_ = 0;
  uint32_t hosts_ = 0;
  uint32_t stripes_ = 1;
  std::vector<Site> sites_;
  std::vector<uint32_t> site_of_;  // These two are by member.
  std::vector<uint32_t> position_of_;
  std::vector<Endpoint> endpoints_;
};

}  // namespace bps

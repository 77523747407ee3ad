// The job's topology: where everything runs. Every process derives the same one from the roster.
//
// A *site* is the ranks of one host, or one server process.
// An *endpoint* is one I/O thread of one process. Endpoints are numbered through the whole job.
// A *stripe* is one of the equal parts into which all work is divided. At each site, one endpoint
// *owns* each stripe. Endpoints of different sites that own a common stripe are *counterparts*.
//
// An endpoint talks only to its counterparts, and to the I/O thread with its own number in each
// other rank of its host.
//
// A Topology never changes, so any thread may read it.
#pragma once

#include <vector>

#include "ps_core/member.h"

namespace bps {

struct Site {
  std::vector<uint32_t> members;  // Roster indices, in rank order.
  uint32_t io_thread_count = 0;   // How many I/O threads each member uses.
  uint32_t first_endpoint = 0;
  // For a server: the fraction of its machine's link that it may count on. This is 0 on a worker's
  // machine, because the ranks there do that machine's summing themselves.
  double link_share = 0;

  uint32_t size() const { return static_cast<uint32_t>(members.size()); }
  uint32_t endpoint_count() const { return size() * io_thread_count; }
  // The number of an endpoint. `local_index` is an index into `members`.
  uint32_t endpoint(uint32_t local_index, uint32_t io_thread) const {
    return first_endpoint + io_thread * size() + local_index;
  }
  // The endpoint that owns a stripe, and which I/O thread of its process that is.
  uint32_t owner(uint32_t stripe) const { return first_endpoint + stripe % endpoint_count(); }
  uint32_t io_thread(uint32_t stripe) const { return stripe % endpoint_count() / size(); }
};

struct Endpoint {
  uint32_t site;
  uint32_t local_index;  // Of its process among the site's members.
  uint32_t io_thread;
};

class Topology {
 public:
  // With `shared_memory`, all workers on one machine form one site. Without, each forms its own.
  Topology(Roster roster, bool shared_memory);

  uint64_t job() const { return roster_.job; }
  uint32_t generation() const { return roster_.generation; }
  // These four are counts.
  uint32_t ranks() const { return ranks_; }
  uint32_t hosts() const { return hosts_; }
  uint32_t servers() const { return static_cast<uint32_t>(sites_.size()) - hosts_; }
  uint32_t stripes() const { return stripes_; }

  const std::vector<Site>& sites() const { return sites_; }  // The hosts, and then the servers.
  const std::vector<Endpoint>& endpoints() const { return endpoints_; }

  // A rank's roster index equals its rank.
  uint32_t site_of(uint32_t roster_index) const { return site_of_[roster_index]; }
  uint32_t endpoint_of(uint32_t roster_index, uint32_t io_thread) const;
  uint32_t roster_index_of(uint32_t endpoint) const;
  const Member& member_at(uint32_t endpoint) const {
    return roster_.members[roster_index_of(endpoint)];
  }
  bool is_server(uint32_t endpoint) const { return endpoints_[endpoint].site >= hosts_; }
  // One of the stripes that `rank` owns on its host. Consecutive selectors take them in turn.
  uint32_t stripe_of(uint32_t rank, uint64_t selector) const;

  // The endpoints that `endpoint` has links to. Servers have no links to each other.
  std::vector<uint32_t> peers_of(uint32_t endpoint) const;
  // Whether two endpoints talk through shared memory. `member` is the process that has `other`. It
  // is passed in because it may be a replacement server, which the roster does not list.
  bool share_memory(uint32_t endpoint, uint32_t other, const Member& member) const;

 private:
  void build_sites();
  void assign_link_shares();
  void number_endpoints();
  void count_stripes();

  Roster roster_;
  bool shared_memory_;
  uint32_t ranks_ = 0;
  uint32_t hosts_ = 0;
  uint32_t stripes_ = 1;
  std::vector<Site> sites_;
  std::vector<uint32_t> site_of_;         // By roster index.
  std::vector<uint32_t> local_index_of_;  // By roster index.
  std::vector<Endpoint> endpoints_;
};

}  // namespace bps

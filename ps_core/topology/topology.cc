#include "ps_core/topology/topology.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace bps {
namespace {

constexpr uint32_t kMaxEvenStripes = 64;

}  // namespace

Topology::Topology(Roster roster, bool shared_memory)
    : roster_(std::move(roster)), shared_memory_(shared_memory) {
  build_sites();
  assign_link_shares();
  number_endpoints();
  count_stripes();
}

void Topology::build_sites() {
  std::map<std::pair<std::string, int32_t>, uint32_t> hosts;
  for (uint32_t roster_index = 0; roster_index < roster_.members.size(); ++roster_index) {
    const Member& member = roster_.members[roster_index];
    auto site_index = static_cast<uint32_t>(sites_.size());
    if (!member.is_server) {
      ++ranks_;
      const std::pair host(member.machine, shared_memory_ ? 0 : member.worker_id);
      site_index = hosts.try_emplace(host, site_index).first->second;
    }
    if (site_index == sites_.size()) sites_.emplace_back();
    Site& site = sites_[site_index];
    // A site uses as many I/O threads as its member with the fewest has.
    const auto available = static_cast<uint32_t>(member.addresses.size());
    site.io_thread_count =
        site.members.empty() ? available : std::min(site.io_thread_count, available);
    site_of_.push_back(site_index);
    local_index_of_.push_back(site.size());
    site.members.push_back(roster_index);
  }
  hosts_ = static_cast<uint32_t>(hosts.size());
}

void Topology::assign_link_shares() {
  if (!shared_memory_) {
    for (size_t i = hosts_; i < sites_.size(); ++i) sites_[i].link_share = 1;
    return;
  }
  std::set<std::string> worker_machines;
  std::map<std::string, int> servers_on;
  for (const Member& member : roster_.members) {
    if (member.is_server) {
      ++servers_on[member.machine];
    } else {
      worker_machines.insert(member.machine);
    }
  }
  for (size_t i = hosts_; i < sites_.size(); ++i) {
    const std::string& machine = roster_.members[sites_[i].members[0]].machine;
    if (worker_machines.count(machine) == 0) sites_[i].link_share = 1.0 / servers_on[machine];
  }
}

void Topology::number_endpoints() {
  for (uint32_t site_index = 0; site_index < sites_.size(); ++site_index) {
    Site& site = sites_[site_index];
    site.first_endpoint = static_cast<uint32_t>(endpoints_.size());
    for (uint32_t i = 0; i < site.endpoint_count(); ++i) {
      endpoints_.push_back({site_index, i % site.size(), i / site.size()});
    }
  }
}

// With the least common multiple of the sites' endpoint counts, all endpoints of a site own equally
// many stripes. If that multiple exceeds kMaxEvenStripes, the largest endpoint count is used.
void Topology::count_stripes() {
  uint32_t largest = 1;
  for (const Site& site : sites_) {
    largest = std::max(largest, site.endpoint_count());
    if (stripes_ <= kMaxEvenStripes) stripes_ = std::lcm(stripes_, site.endpoint_count());
  }
  if (stripes_ > kMaxEvenStripes) stripes_ = largest;
}

uint32_t Topology::endpoint_of(uint32_t roster_index, uint32_t io_thread) const {
  return sites_[site_of_[roster_index]].endpoint(local_index_of_[roster_index], io_thread);
}

uint32_t Topology::stripe_of(uint32_t rank, uint64_t selector) const {
  const uint32_t ranks_on_host = sites_[site_of_[rank]].size();
  return local_index_of_[rank] +
         ranks_on_host * static_cast<uint32_t>(selector % (stripes_ / ranks_on_host));
}

uint32_t Topology::roster_index_of(uint32_t endpoint) const {
  const Endpoint& where = endpoints_[endpoint];
  return sites_[where.site].members[where.local_index];
}

std::vector<uint32_t> Topology::peers_of(uint32_t endpoint) const {
  const Endpoint& where = endpoints_[endpoint];
  const Site& own = sites_[where.site];
  std::set<uint32_t> peers;
  for (uint32_t local_index = 0; local_index < own.size(); ++local_index) {
    peers.insert(own.endpoint(local_index, where.io_thread));
  }
  const size_t reachable_sites = where.site < hosts_ ? sites_.size() : hosts_;
  for (uint32_t stripe = endpoint - own.first_endpoint; stripe < stripes_;
       stripe += own.endpoint_count()) {
    for (size_t site = 0; site < reachable_sites; ++site) peers.insert(sites_[site].owner(stripe));
  }
  peers.erase(endpoint);
  return {peers.begin(), peers.end()};
}

bool Topology::share_memory(uint32_t endpoint, uint32_t other, const Member& member) const {
  return member_at(endpoint).machine == member.machine &&
         (shared_memory_ || endpoints_[endpoint].site == endpoints_[other].site);
}

}  // namespace bps

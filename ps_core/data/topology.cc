#include "ps_core/data/topology.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace bps {
namespace {

// Up to here, sites of different sizes all get equal work on each endpoint.
constexpr uint32_t kEvenStripes = 64;

}  // namespace

Topology::Topology(Roster roster, bool shared_memory)
    : roster_(std::move(roster)), shared_memory_(shared_memory) {
  form_sites();
  weigh_servers();
  uint32_t most = 1;
  for (uint32_t index = 0; index < sites_.size(); ++index) {
    Site& site = sites_[index];
    site.first_endpoint = static_cast<uint32_t>(endpoints_.size());
    for (uint32_t i = 0; i < site.endpoints(); ++i) {
      endpoints_.push_back({index, i % site.size(), i / site.size()});
    }
    most = std::max(most, site.endpoints());
    if (stripes_ <= kEvenStripes) stripes_ = std::lcm(stripes_, site.endpoints());
  }
  if (stripes_ > kEvenStripes) stripes_ = most;
}

void Topology::form_sites() {
  std::map<std::pair<std::string, int32_t>, uint32_t> hosts;
  for (uint32_t index = 0; index < roster_.members.size(); ++index) {
    const Member& member = roster_.members[index];
    auto site = static_cast<uint32_t>(sites_.size());
    if (!member.is_server) {
      ++ranks_;
      site = hosts.try_emplace({member.machine, shared_memory_ ? 0 : member.worker_id}, site)
                 .first->second;
    }
    const auto lanes = static_cast<uint32_t>(member.lanes.size());
    if (site == sites_.size()) sites_.emplace_back().lanes = lanes;
    position_of_.push_back(sites_[site].size());
    sites_[site].members.push_back(index);
    sites_[site].lanes = std::min(sites_[site].lanes, lanes);
    site_of_.push_back(site);
  }
  hosts_ = static_cast<uint32_t>(hosts.size());
}

void Topology::weigh_servers() {
  if (!shared_memory_) {
    for (size_t i = hosts_; i < sites_.size(); ++i) sites_[i].link_share = 1;
    return;
  }
  std::set<std::string> worker_machines;
  std::map<std::string, int> servers;
  for (const Member& member : roster_.members) {
    if (member.is_server) {
      ++servers[member.machine];
    } else {
      worker_machines.insert(member.machine);
    }
  }
  for (size_t i = hosts_; i < sites_.size(); ++i) {
    const std::string& machine = roster_.members[sites_[i].members[0]].machine;
    if (worker_machines.count(machine) == 0) sites_[i].link_share = 1.0 / servers[machine];
  }
}

uint32_t Topology::endpoint_of(uint32_t member, uint32_t lane) const {
  return sites_[site_of_[member]].endpoint(position_of_[member], lane);
}

uint32_t Topology::stripe_of(uint32_t rank, uint64_t turn) const {
  const uint32_t neighbours = sites_[site_of_[rank]].size();
  return position_of_[rank] + neighbours * static_cast<uint32_t>(turn % (stripes_ / neighbours));
}

uint32_t Topology::seat_of(uint32_t endpoint) const {
  const Endpoint& where = endpoints_[endpoint];
  return sites_[where.site].members[where.position];
}

std::vector<uint32_t> Topology::peers_of(uint32_t endpoint) const {
  const Endpoint& where = endpoints_[endpoint];
  const Site& own = sites_[where.site];
  std::set<uint32_t> peers;
  for (uint32_t position = 0; position < own.size(); ++position) {
    peers.insert(own.endpoint(position, where.lane));
  }
  const size_t reached = where.site < hosts_ ? sites_.size() : hosts_;
  for (uint32_t stripe = endpoint - own.first_endpoint; stripe < stripes_;
       stripe += own.endpoints()) {
    for (size_t site = 0; site < reached; ++site) peers.insert(sites_[site].owner(stripe));
  }
  peers.erase(endpoint);
  return {peers.begin(), peers.end()};
}

bool Topology::share_memory(uint32_t endpoint, uint32_t other, const Member& member) const {
  return member_at(endpoint).machine == member.machine &&
         (shared_memory_ || endpoints_[endpoint].site == endpoints_[other].site);
}

}  // namespace bps

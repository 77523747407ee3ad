#include "ps_core/topology/group.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "ps_core/failure.h"

namespace bps {
namespace {

std::vector<int32_t> all_ranks(const Topology& topology) {
  std::vector<int32_t> ranks(topology.ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Group::Group(const Topology& topology) : Group(topology, all_ranks(topology)) {}

Group::Group(const Topology& topology, std::vector<int32_t> ranks) : ranks_(std::move(ranks)) {
  if (ranks_.empty()) throw Failure(Cause::kUsage, "A process set needs at least one rank.");
  for (const int32_t rank : ranks_) {
    if (static_cast<uint32_t>(rank) >= topology.ranks()) {
      throw Failure(Cause::kUsage, "A process set cannot have rank " + std::to_string(rank) +
                                       ": the ranks are 0 to " +
                                       std::to_string(topology.ranks() - 1) + ".");
    }
    if (!indices_.emplace(rank, indices_.size()).second) {
      throw Failure(Cause::kUsage, "A process set has rank " + std::to_string(rank) + " twice.");
    }
    const uint32_t host = topology.site_of(static_cast<uint32_t>(rank));
    if (++ranks_on_[host] == 1) hosts_.push_back(host);
    max_ranks_per_host_ = std::max(max_ranks_per_host_, ranks_on_[host]);
    key_ = mixed(key_, static_cast<uint32_t>(rank));
  }
  std::sort(hosts_.begin(), hosts_.end());
  const bool is_whole_job =
      size() == topology.ranks() && std::is_sorted(ranks_.begin(), ranks_.end());
  key_ = is_whole_job ? kWholeJob : key_ | 1;  // An odd key never equals kWholeJob.
}

Group Group::without(const Topology& topology, const std::vector<int32_t>& absent) const {
  const std::unordered_set<int32_t> gone(absent.begin(), absent.end());
  std::vector<int32_t> present;
  std::copy_if(ranks_.begin(), ranks_.end(), std::back_inserter(present),
               [&](int32_t rank) { return gone.count(rank) == 0; });
  return {topology, std::move(present)};
}

}  // namespace bps

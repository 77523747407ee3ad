// The ranks that take part in an operation: the whole job, or a process set.
//
// A Group never changes, so any thread may read it.
#pragma once

#include <unordered_map>

#include "ps_core/coding/mixing.h"
#include "ps_core/topology/topology.h"

namespace bps {

class Group {
 public:
  static constexpr uint64_t kWholeJob = 0;  // The key of all ranks in rank order.

  explicit Group(const Topology& topology);  // The whole job.
  // Gathers and scatters follow the order of `ranks`. Throws a Failure unless the ranks are
  // distinct and exist.
  Group(const Topology& topology, std::vector<int32_t> ranks);
  // This group, less the ranks in `absent`.
  Group without(const Topology& topology, const std::vector<int32_t>& absent) const;

  // A hash of the ranks and their order, which stands for the group in messages.
  uint64_t key() const { return key_; }
  const std::vector<int32_t>& ranks() const { return ranks_; }
  size_t size() const { return ranks_.size(); }
  bool has(int32_t rank) const { return indices_.count(rank) != 0; }
  size_t index_of(int32_t rank) const { return indices_.at(rank); }

  // The sites that have a rank of this group, in ascending order.
  const std::vector<uint32_t>& hosts() const { return hosts_; }
  uint32_t ranks_on(uint32_t host) const { return ranks_on_.at(host); }
  uint32_t max_ranks_per_host() const { return max_ranks_per_host_; }

 private:
  std::vector<int32_t> ranks_;
  uint64_t key_ = kWholeJob;
  std::unordered_map<int32_t, size_t> indices_;
  std::vector<uint32_t> hosts_;
  std::unordered_map<uint32_t, uint32_t> ranks_on_;
  uint32_t max_ranks_per_host_ = 0;
};

}  // namespace bps

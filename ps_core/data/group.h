// The ranks that take part in an operation: the whole job, or a process set.
#pragma once

#include <unordered_map>

#include "ps_core/coding/mixing.h"
#include "ps_core/data/topology.h"

namespace bps {

class Group {
 public:
  static constexpr uint64_t kWholeJob = 0;

  explicit Group(const Topology& topology);
  // Gathers and scatters follow the order of `ranks`. Throws unless they are distinct and exist.
  Group(const Topology& topology, std::vector<int32_t> ranks);
  Group without(const Topology& topology, const std::vector<int32_t>& absent) const;

  uint64_t key() const { return key_; }  // Stands for the ranks and their order.
  const std::vector<int32_t>& ranks() const { return ranks_; }
  size_t size() const { return ranks_.size(); }
  bool has(int32_t rank) const { return indices_.count(rank) != 0; }
  size_t index_of(int32_t rank) const { return indices_.at(rank); }

  const std::vector<uint32_t>& hosts() const { return hosts_; }  // In order.
  uint32_t ranks_on(uint32_t host) const { return ranks_on_.at(host); }
  uint32_t most_on_a_host() const { return most_on_a_host_; }

 private:
  std::vector<int32_t> ranks_;
  uint64_t key_ = kWholeJob;
  std::unordered_map<int32_t, size_t> indices_;
  std::vector<uint32_t> hosts_;
  std::unordered_map<uint32_t, uint32_t> ranks_on_;
  uint32_t most_on_a_host_ = 0;
};

}  // namespace bps

// What one lane has exchanged with each site over the network. Only the lane writes it.
#pragma once

#include <algorithm>
#include <atomic>

#include "ps_core/watch/sample.h"

namespace bps {

class Traffic {
 public:
  class Counter {
   public:
    void add(uint64_t amount) { value_.store(value() + amount, std::memory_order_relaxed); }
    uint64_t value() const { return value_.load(std::memory_order_relaxed); }

   private:
    std::atomic<uint64_t> value_{0};
  };
  struct Counters {
    Counter sent, received, chunks, queued_ns;
  };

  explicit Traffic(size_t sites = 0) : sites_(sites) {}
  Counters& with(uint32_t site) { return sites_[site]; }

  void add_to(std::vector<SiteTraffic>& sums) const {
    const size_t shown = std::min(sites_.size(), kMostSitesShown);
    sums.resize(std::max(sums.size(), shown));
    for (uint32_t site = 0; site < shown; ++site) {
      sums[site].site = site;
      sums[site].sent += sites_[site].sent.value();
      sums[site].received += sites_[site].received.value();
      sums[site].chunks += sites_[site].chunks.value();
      sums[site].queued_ns += sites_[site].queued_ns.value();
    }
  }

 private:
  std::vector<Counters> sites_;
};

}  // namespace bps

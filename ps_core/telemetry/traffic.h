// Traffic counts what one I/O thread has exchanged with each site over the network. Only that I/O
// thread writes the counters. Any thread may read them.
#pragma once

#include <algorithm>
#include <atomic>

#include "ps_core/telemetry/sample.h"

namespace bps {

class Traffic {
 public:
  // It has a single writer, so a plain load and store can replace a locked addition.
  class Counter {
   public:
    void add(uint64_t amount) { value_.store(value() + amount, std::memory_order_relaxed); }
    uint64_t value() const { return value_.load(std::memory_order_relaxed); }

   private:
    std::atomic<uint64_t> value_{0};
  };
  struct Counters {
    Counter sent, received, chunks, queued_ns;  // As in SiteTraffic.
    Counter saved;                              // As in Sample.
  };

  explicit Traffic(size_t sites = 0) : sites_(sites) {}
  Counters& with(uint32_t site) { return sites_[site]; }

  // Adds these counters to the sample, whose traffic is indexed by site and grows as needed.
  void add_to(Sample& sample) const {
    for (const Counters& counters : sites_) sample.saved += counters.saved.value();
    std::vector<SiteTraffic>& sums = sample.traffic;
    const size_t shown = std::min(sites_.size(), kMaxSitesShown);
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

// The bytes that a process's tables have moved over the network. Any thread may count and read.
struct TableTraffic {
  std::atomic<uint64_t> sent{0};
  std::atomic<uint64_t> received{0};

  // Counts a message, with its label of 32 bytes.
  static void count(std::atomic<uint64_t>& counter, size_t payload_bytes) {
    counter.fetch_add(32 + payload_bytes, std::memory_order_relaxed);
  }
};

}  // namespace bps

// A holder: one thread's tables, and its links to the ranks. It outlives the job's generations, and
// takes requests only from the ranks of the present one. That thread owns it.
#pragma once

#include <atomic>
#include <set>
#include <unordered_map>

#include "ps_core/tables/held_table.h"

namespace bps {

class Holder final : public Receiver {
 public:
  // Another thread sets `generation` to the id of each new generation.
  Holder(Pool& pool, MemoryBudget& budget, TableTraffic& traffic,
         const std::atomic<uint64_t>& generation)
      : context_{pool, budget, traffic}, generation_(generation) {}

  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& /*reason*/) override { ranks_.erase(&link); }

 private:
  struct Rank {
    std::shared_ptr<Link> link;
    bool is_remote;
    std::set<uint64_t> other_specs = {};  // The tables that it disagrees on.
  };

  void begin_generation(uint64_t generation);
  void on_request(Rank& rank, ReceivedRequest request);

  HolderContext context_;
  const std::atomic<uint64_t>& generation_;
  uint64_t known_generation_ = 0;
  std::unordered_map<const Link*, Rank> ranks_;
  std::unordered_map<uint64_t, HeldTable> tables_;  // By their keys.
};

}  // namespace bps

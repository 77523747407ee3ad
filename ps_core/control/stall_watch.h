// Decides when a rank tells the scheduler of an operation that others have not submitted.
#pragma once

#include "ps_core/control/client.h"
#include "ps_core/control/stall.h"
#include "ps_core/data/ledger.h"

namespace bps {

class StallWatch {
 public:
  StallWatch(Ledger& ledger, const Timeouts& limits) : ledger_(ledger), limits_(limits) {}

  // For the control thread, which calls it several times a second.
  std::optional<Stall> check();
  // For a thread that has waited for this one for another while.
  std::optional<Stall> check_awaited(const Operation& operation, bool would_yield);
  void note_finished_peer() { peer_finished_ = true; }

 private:
  Ledger& ledger_;
  const Timeouts& limits_;
  std::atomic<bool> peer_finished_{false};
  std::atomic<double> last_question_{0};
  uint64_t stalled_sequence_ = 0;
  double next_warning_ = 0;
  double next_alarm_ = 0;
};

}  // namespace bps

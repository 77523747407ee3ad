// Decides when a rank tells the scheduler of an operation that others have not submitted.
#pragma once

#include "ps_core/control/channel.h"
#include "ps_core/control/stall.h"
#include "ps_core/data/ledger.h"

namespace bps {

class StallWatch {
 public:
  StallWatch(Ledger& ledger, const Timeouts& limits) : ledger_(ledger), limits_(limits) {}

  // For the control thread, which calls it several times a second. Throws if operations that all
  // ranks have submitted stand still for the stall timeout, whatever the cause.
  std::optional<Stall> check();
  // For a thread that would yield, and has waited for this one for another while.
  std::optional<Stall> check_crossing(const Operation& operation);
  void note_finished_peer() { peer_finished_ = true; }

 private:
  void check_progress(double time);
  std::optional<Stall> check_limits(double time);
  static std::optional<Stall> ask_now_and_then(const Operation& operation, Concern concern,
                                               std::atomic<double>& last_time);

  Ledger& ledger_;
  const Timeouts& limits_;
  bool peer_finished_ = false;
  std::atomic<double> last_crossing_{0};
  std::atomic<double> last_question_{0};
  uint64_t progress_ = 0;
  double last_check_ = 0;
  double standstill_ = 0;  // Seconds.
  uint64_t stalled_sequence_ = 0;
  double next_warning_ = 0;
  double next_alarm_ = 0;
};

}  // namespace bps

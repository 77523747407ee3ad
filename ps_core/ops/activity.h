// Activity: a rank's totals for `bps status`, and its records for a timeline.
//
// The operation table owns it, and calls every method under the table's lock.
//
// A rank counts as waiting while it needs some result: a thread is blocked for the operation, has
// polled it, or follows its completions. A submission shows that the rank was working until then,
// so it restarts the wait. A graph or an engine follows each operation from its start, so its wait
// is the time from its last gradient to its last result.
#pragma once

#include "ps_core/ops/steps.h"
#include "ps_core/telemetry/journal.h"
#include "ps_core/telemetry/sample.h"

namespace bps {

class Activity {
 public:
  Journal& journal() { return journal_; }

  void announce_step() { steps_.announce(); }
  // `is_first` means that no other operation is in flight.
  void on_submitted(Operation& operation, uint64_t name_hash, bool is_first);
  void on_needed(Operation& operation);
  void on_planned(Operation& operation, uint64_t plan);
  void on_ended(const Operation& operation);
  // The totals at `time`, including a wait and transfers that are still going on. `needs_others`
  // means that the rank waits for an operation that some other rank has yet to submit.
  Totals totals(double time, bool needs_others) const;

 private:
  Journal journal_;
  Steps steps_;
  Totals totals_;
  // How many operations in flight are needed, have a plan, and go into the timeline.
  size_t needed_ = 0;
  size_t planned_ = 0;
  size_t recorded_ = 0;
  double waiting_since_ = 0;
  double last_match_ = 0;  // When a needed operation was last matched.
  double transferring_since_ = 0;
};

}  // namespace bps

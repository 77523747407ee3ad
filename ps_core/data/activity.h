// A rank's totals, and its part of a timeline. The ledger calls all of this under its lock.
//
// A rank waits while it needs some result: a thread is blocked for it, has polled it, or has asked
// for a notice. A submission shows that the rank was at work until then, so the wait begins anew.
// For a graph or an engine, that leaves the time from its last gradient to its last result.
#pragma once

#include "ps_core/data/steps.h"
#include "ps_core/watch/journal.h"
#include "ps_core/watch/sample.h"

namespace bps {

class Activity {
 public:
  Journal& journal() { return journal_; }

  void announce_step() { steps_.announce(); }
  void on_submitted(Operation& operation, uint64_t name_hash, bool is_first);
  void on_needed(Operation& operation);
  void on_planned(Operation& operation, uint64_t plan);
  void on_ended(const Operation& operation);
  // With the wait and the transfers that are going on.
  Totals totals(double time, bool needs_others) const;

 private:
  Journal journal_;
  Steps steps_;
  Totals totals_;
  size_t needed_ = 0;  // These three count operations in flight.
  size_t planned_ = 0;
  size_t recorded_ = 0;
  double waiting_since_ = 0;
  double last_match_ = 0;  // Of those that were needed.
  double transferring_since_ = 0;
};

}  // namespace bps

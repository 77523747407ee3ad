// Takes the ranks' reports of stalls, and runs a StallInquiry for one at a time. The result is
// nothing, a warning, a kDeadlocked message or the job's failure. The scheduler's thread owns it.
#pragma once

#include <limits>

#include "ps_core/control/scheduler/peer.h"
#include "ps_core/control/scheduler/stall_inquiry.h"

namespace bps {

class StallCoordinator {
 public:
  StallCoordinator(const Peers& roster, size_t ranks) : roster_(roster), ranks_(ranks) {}

  void on_stalled(const Peer& peer, Stall stall);
  // May throw the Failure that ends the job.
  void on_reply(const Peer& peer, const OperationStatus& status);

 private:
  bool has_warned_of(const Stall& stall) const;
  void start_inquiry(const Peer& peer, Stall stall);
  void conclude(const StallInquiry& inquiry);
  void ask_for_stacks(const StallInquiry& inquiry) const;
  void send_to_involved_ranks(const StallInquiry& inquiry, Control type) const;

  const Peers& roster_;
  size_t ranks_;
  std::optional<StallInquiry> inquiry_;
  const Peer* stalled_peer_ = nullptr;
  std::unique_ptr<std::pair<const Peer*, Stall>> next_;  // The report that waits for its turn.
  double paused_until_ = 0;
  double last_warning_ = -std::numeric_limits<double>::infinity();
};

}  // namespace bps

// Takes the ranks' reports of stalls, and inquires into them one at a time.
#pragma once

#include <limits>

#include "ps_core/control/peer.h"
#include "ps_core/control/stall_inquiry.h"

namespace bps {

class StallDesk {
 public:
  StallDesk(const Peers& roster, size_t ranks) : roster_(roster), ranks_(ranks) {}

  void on_stalled(const Peer& peer, Stall stall);
  void on_reply(const Peer& peer, const Testimony& testimony);  // May throw the job's Failure.

 private:
  bool has_warned_of(const Stall& stall) const;
  void inquire(const Peer& peer, Stall stall);
  void conclude(const StallInquiry& inquiry);
  void tell_concerned(const StallInquiry& inquiry, Control type) const;

  const Peers& roster_;
  size_t ranks_;
  std::optional<StallInquiry> inquiry_;
  const Peer* stalled_peer_ = nullptr;
  std::unique_ptr<std::pair<const Peer*, Stall>> next_;
  double rests_until_ = 0;
  double last_warning_ = -std::numeric_limits<double>::infinity();
};

}  // namespace bps

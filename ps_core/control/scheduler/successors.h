// Tells the members who is to take over if this scheduler is lost. The scheduler's thread owns it.
#pragma once

#include "ps_core/control/job_record.h"
#include "ps_core/control/scheduler/peer.h"

namespace bps {

class Successors {
 public:
  // The ranks that choose() will take from this roster, in order.
  static Peers among(const Peers& roster);
  // Chooses among the ranks of a generation that has just started, and tells all of these peers.
  void choose(const Peers& roster, const Peers& waiting);
  void tell(const Peer& peer) const;  // For one that comes later.
  // Tells the chosen ranks which servers stand by, if that has changed.
  void update_standbys(const Peers& waiting);
  // Tells the same to all ranks of a roster that is about to be sent. A server that this roster
  // leaves out may hold rows, so a successor must wait for it.
  static void tell_standbys(const Peers& roster, const Peers& waiting);
  bool exist() const { return !chosen_.empty(); }

 private:
  Peers chosen_;
  std::optional<std::string> standbys_as_sent_;
};

}  // namespace bps

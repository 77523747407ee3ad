// Builds a generation's roster from the peers that wait, or says who is missing. These functions
// run on the scheduler's thread. `away` holds the last generation's members that have yet to
// register again.
#pragma once

#include "ps_core/control/scheduler/peer.h"

namespace bps {

struct RosterAttempt {
  Peers roster;         // Empty while somebody is missing. Otherwise each member has its numbers.
  std::string missing;  // Who is missing and who is here, for messages.
};

// Builds a roster with the numbers of workers and servers in `config`, for the first generation and
// after resume(). Throws the Failure that ends the job.
RosterAttempt build_roster_by_config(const JobConfig& config, const Peers& waiting,
                                     const Peers& away, bool is_first);
// Builds the roster of an elastic job's later generation. Survivors keep their order, and new ranks
// follow them.
RosterAttempt build_roster_from_survivors(const JobConfig& config, const Peers& waiting,
                                          const Peers& away);
// Returns the waiting ranks of those new workers whose ranks have all registered.
Peers ranks_of_complete_new_workers(const Peers& waiting);

}  // namespace bps

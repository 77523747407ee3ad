// Whether those who wait make up a job, and if so in which seats.
#pragma once

#include "ps_core/control/peer.h"

namespace bps {

struct RollCall {
  Peers roster;         // Empty while somebody is missing. Their members have their numbers.
  std::string missing;  // Who that is, and who is here.
};

// For the first generation, and after resume(). Throws the Failure that ends the job.
RollCall call_by_terms(const Terms& terms, const Peers& waiting, const Peers& away, bool is_first);
// For an elastic job's later generations. Survivors keep their order, and newcomers follow them.
RollCall call_survivors(const Terms& terms, const Peers& waiting, const Peers& away);
// The waiting ranks of new workers that have come with all of theirs.
Peers whole_newcomers(const Peers& waiting);

}  // namespace bps

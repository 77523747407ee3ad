// Lets a van's links carry messages only once both ends have proved that they know the job's key.
//
//   connecting end                        listening end
//   a random number           ->
//                             <-          another
//   its HMAC of both          ->
//                             <-          its own HMAC of both, or a refusal
//
// The connecting end goes first, so a stranger who connects gets nothing to guess the key from. All
// four fit in labels, so nothing is allocated for a stranger either.
#pragma once

#include "transports/van.h"

namespace bps {

// The reason with which a link to an end with another key closes.
constexpr const char* kOtherKey = "its BYTEPS_JOB_TOKEN differs from this role's";

using VanMaker = std::unique_ptr<Van> (*)(const VanContext&);

std::unique_ptr<Van> make_guarded(VanMaker make, const VanContext& context);

}  // namespace bps

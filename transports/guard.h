// The guard wraps a van, and lets a link carry messages only once both ends have proved that they
// know the job's key. The van's thread owns it.
//
//   connecting end                        listening end
//   a random number           ->
//                             <-          another
//   its HMAC of both          ->
//                             <-          its own HMAC of both, or a refusal
//
// The connecting end proves itself first, so a stranger who connects gets nothing to guess the key
// from. All four messages fit in labels, so nothing is allocated for a stranger either.
#pragma once

#include "transports/van.h"

namespace bps {

// The reason that on_closed() gives when the other end has another key.
constexpr const char* kOtherKey = "its BYTEPS_JOB_TOKEN differs from this role's";
// The advice that goes with kOtherKey. byteps_like/_config/token.py makes the file.
constexpr const char* kShareTheKey =
    "Where that variable is not set, the token is in ~/.byteps_like_token. Copy that file from the "
    "scheduler's host to the others, or give every role the same BYTEPS_JOB_TOKEN.";

using VanMaker = std::unique_ptr<Van> (*)(const VanContext&);

std::unique_ptr<Van> make_guarded(VanMaker make, const VanContext& context);

}  // namespace bps

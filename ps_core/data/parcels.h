// A rank's two ends of a chunk that has a recipe: what it sends, and what it does with the result.
#pragma once

#include "ps_core/coding/services.h"
#include "ps_core/data/operation.h"

namespace bps {

// A partition of the tensor, or for rows a stretch of the hashes.
struct Span {
  size_t offset;
  size_t size;
};

Recipe recipe_for(const Operation& operation, Span span);
// `input` is the operation's, under whatever lease the parcel should hold.
Buffer parcel_for(const Operation& operation, const Recipe& recipe, Span span, const Buffer& input,
                  Pool& pool);
void take_parcel(Operation& operation, Span span, const Buffer& result, Services& services);

// The whole way, for a rank that is its own host and server.
void serve_alone(Operation& operation, Services& services);

}  // namespace bps

// What one thread does with the parcels of chunks that have a recipe, at a host and at a server.
#pragma once

#include "ps_core/coding/compressor.h"
#include "ps_core/coding/rows.h"

namespace bps {

class Services {
 public:
  explicit Services(Pool& pool) : pool_(pool) {}

  // Both take parcels in their senders' order, and may throw Garbled.
  Buffer on_host(const Recipe& recipe, const std::vector<Buffer>& ranks) {
    if (recipe.service == Service::kCompress) return compressor_.on_host(recipe, ranks);
    if (recipe.service == Service::kMergeRows) return merge_rows(recipe, ranks, false, pool_);
    return recipe.ends_on_host() ? slots_.access(recipe, ranks[0], pool_) : ranks[0];
  }
  Buffer across_hosts(const Recipe& recipe, const std::vector<Buffer>& hosts) {
    if (recipe.service == Service::kCompress) return compressor_.across_hosts(recipe, hosts);
    if (recipe.service == Service::kMergeRows) return merge_rows(recipe, hosts, true, pool_);
    return slots_.access(recipe, hosts[0], pool_);
  }

  Compressor& compressor() { return compressor_; }
  Pool& pool() { return pool_; }

 private:
  Pool& pool_;
  Slots slots_;
  Compressor compressor_{slots_, pool_};
};

}  // namespace bps

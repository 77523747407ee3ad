// ChunkHandlers: does what a chunk spec asks for, first on the sending host and then at the site
// that serves the chunk.
//
// Each I/O thread owns one, with the slots in it. A rank that is alone in its process set uses
// another on the caller's thread, under a lock of the node.
#pragma once

#include "ps_core/coding/compressor.h"
#include "ps_core/coding/rows.h"

namespace bps {

class ChunkHandlers {
 public:
  explicit ChunkHandlers(Pool& pool) : pool_(pool) {}

  // Combines the encoded chunks of one host's ranks, given in the order of the ranks. The spec must
  // have passed its check(). Throws Garbled if a chunk is invalid.
  Buffer on_host(const ChunkSpec& spec, const std::vector<Buffer>& ranks) {
    if (spec.service == Service::kCompress) return compressor_.on_host(spec, ranks);
    if (spec.service == Service::kMergeRows) return merge_rows(spec, ranks, false, pool_);
    return spec.ends_on_host() ? slots_.access(spec, ranks[0], pool_) : ranks[0];
  }
  // The same at the serving site, for the hosts' chunks. Returns the result that goes back.
  Buffer across_hosts(const ChunkSpec& spec, const std::vector<Buffer>& hosts) {
    if (spec.service == Service::kCompress) return compressor_.across_hosts(spec, hosts);
    if (spec.service == Service::kMergeRows) return merge_rows(spec, hosts, true, pool_);
    return slots_.access(spec, hosts[0], pool_);
  }

  Compressor& compressor() { return compressor_; }
  Pool& pool() { return pool_; }

 private:
  Pool& pool_;
  Slots slots_;
  Compressor compressor_{slots_, pool_};
};

}  // namespace bps

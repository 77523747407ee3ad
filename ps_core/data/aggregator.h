// The server's job, on spare servers and worker hosts alike: takes a chunk from every host, sums
// it once, and sends it back. Chunks describe themselves, so it keeps nothing between them.
#pragma once

#include "ps_core/data/post.h"

namespace bps {

class Aggregator {
 public:
  explicit Aggregator(Post& post) : post_(post) {}

  // `output` is where this endpoint itself wants the result, if it does.
  void on_push(uint32_t from, const Header& header, Buffer payload, Buffer output);

 private:
  Post& post_;
  Collector pushes_;
};

}  // namespace bps

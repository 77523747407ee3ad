// The server's job, on spare servers and worker hosts alike: takes a chunk from every host, sums
// it once, and sends it back. Chunks describe themselves, so it keeps nothing between them but what
// their recipes put into slots.
#pragma once

#include "ps_core/data/post.h"

namespace bps {

class Aggregator {
 public:
  explicit Aggregator(Post& post) : post_(post) {}

  // `output` is where this endpoint itself wants the result, if it does.
  void on_push(const Header& header, Piece piece, Buffer output);

 private:
  // The packed sum. If that would not pay, nothing, and the pieces are all dense afterwards.
  Buffer sum_if_sparse(const Header& header, Pieces& pieces);

  Post& post_;
  Collector pushes_;
};

}  // namespace bps

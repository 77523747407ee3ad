// The server's job, on spare servers and worker hosts alike: takes a chunk from every host, sums
// it once, and sends it back. Chunks describe themselves, so it keeps nothing between them but what
// their recipes put into slots, and what custody.h needs.
#pragma once

#include "ps_core/data/post.h"
#include "ps_core/data/tallies.h"

namespace bps {

class Aggregator {
 public:
  explicit Aggregator(Post& post) : post_(post) {}

  // `output` is where this endpoint itself wants the result, if it does.
  void on_push(const Header& header, Piece piece, Buffer output);
  void on_tally(uint32_t from, const Header& header);
  void on_rescue(uint32_t from, const Header& header, Buffer payload);
  void on_redone(uint32_t from);

 private:
  struct Rescued {
    Header header;
    Buffer payload;
    uint64_t loss = 0;  // Its number.
  };

  void reply(Header header, const Buffer& result, const Pieces& pushes, double time);
  // The packed sum. If that would not pay, nothing, and the pieces are all dense afterwards.
  Buffer sum_if_sparse(const Header& header, Pieces& pieces);

  Post& post_;
  Collector pushes_;
  Tallies tallies_;  // On a spare. The others are for a host.
  ChunkMap<Rescued> rescued_;
  std::unordered_map<uint32_t, uint64_t> redone_;  // How many losses each counterpart has seen to.
  const size_t counterparts_ = post_.counterparts().size();
};

}  // namespace bps

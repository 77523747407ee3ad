// A host's job, for the stripes of one endpoint: makes one piece of its ranks' pieces, sends that
// to the site that serves, without its zeros if it has many, and hands the result round. The
// endpoint's own rank need not take part.
#pragma once

#include "ps_core/data/post.h"
#include "ps_core/data/transfers.h"

namespace bps {

class Relay {
 public:
  Relay(Post& post, Transfers& own) : post_(post), own_(own) {}

  void on_part(const Header& header, Piece piece);
  void on_result(const Header& header, const Buffer& payload);

 private:
  struct Pushed {
    Pieces parts;  // Without their payloads.
    Buffer kept;   // A copy that starts on this host does not come back to it.
    const std::byte* address = nullptr;  // Of the host's piece.
    size_t dense_bytes = 0;
    size_t sent_bytes = 0;
  };

  void push(const Header& header, Pieces parts, const Buffer& partial);
  void push_parcel(const Header& header, Pieces parts);
  void hand_round(const Header& result, const Pieces& parts, const Buffer& payload);

  Post& post_;
  Transfers& own_;
  Collector parts_;
  ChunkMap<Pushed> pushed_;
};

}  // namespace bps

// A host's job, for the stripes of one endpoint: makes one piece of its ranks' pieces, sends that
// to the site that serves, without its zeros if it has many, and hands the result round. The
// endpoint's own rank need not take part.
#pragma once

#include "ps_core/data/custody.h"
#include "ps_core/data/post.h"
#include "ps_core/data/transfers.h"

namespace bps {

class Relay {
 public:
  Relay(Post& post, Transfers& own) : post_(post), own_(own) {}

  void on_part(const Header& header, Piece piece);
  void on_result(uint32_t from, const Header& header, const Buffer& payload);
  void on_tally_asked(uint32_t from);
  // Sends all that the server had, or still owed, to its substitutes.
  void on_server_lost(const ServerChange& change);

 private:
  struct Pushed {
    Pieces parts;  // Without their payloads.
    Header header;
    std::optional<Recipe> recipe;
    Buffer piece;  // As it is sent. It stays only while it may have to go again.
    size_t sent_bytes = 0;
    size_t dense_bytes = 0;
    const std::byte* address = nullptr;  // Of the host's dense piece.
    Buffer kept = {};  // A copy that starts on this host does not come back to it.
    uint32_t server = 0;
    double sent_at = 0;
  };

  void push(const Header& header, Pieces parts, const Buffer& partial);
  void push_parcel(const Header& header, Pieces parts);
  void send(Pushed& pushed);
  uint32_t substitute_for(const Pushed& pushed) const;
  void hand_round(const Header& result, const Pieces& parts, const Buffer& payload);

  Post& post_;
  Transfers& own_;
  Collector parts_;
  ChunkMap<Pushed> pushed_;
  Custody custody_;
};

}  // namespace bps

// An aggregator does the work of a summing site, on spare servers and worker hosts alike. It takes
// a chunk's piece from every host, sums the pieces once, and sends the result back.
//
// Chunks describe themselves, so an aggregator needs no set-up. Between chunks it keeps only the
// slots of encoded chunks, and what the loss of a server requires (see recovery/replay_log.h).
//
// Each I/O thread owns one aggregator.
#pragma once

#include "ps_core/endpoint/context.h"
#include "ps_core/recovery/ack_tracker.h"

namespace bps {

class Aggregator {
 public:
  explicit Aggregator(EndpointContext& context) : context_(context) {}

  // If this endpoint's own rank waits for the chunk, `output` is where it wants the result.
  void on_push(const Header& header, Piece piece, Buffer output);

  // On a spare server: a host reports its ack count.
  void on_ack(uint32_t from, const Header& header);

  // On a worker host, as the substitute for a lost server.
  void on_replay_result(uint32_t from, const Header& header, Buffer payload);
  void on_replay_done(uint32_t from);

 private:
  struct ReplayedResult {
    Header header;
    Buffer payload;
    uint64_t loss = 0;  // Which loss of a server it was replayed for, counted from 1.
  };

  // `output` is as for on_push.
  OutgoingChunk reduce(const Header& header, Pieces& pieces, Buffer output);
  // Gives all pieces the same lines. Returns those, or nothing if the pieces are now dense.
  std::optional<Runs> align(const Header& header, Pieces& pieces);
  // Sends the result to the senders of `pushes`. Their wait ended at `time`.
  void reply(Header header, OutgoingChunk result, const Pieces& pushes, double time);

  EndpointContext& context_;
  Collector pushes_;

  AckTracker ack_tracker_;  // Only a spare server uses it.

  // Only a worker host uses these.
  ChunkMap<ReplayedResult> replayed_;
  std::unordered_map<uint32_t, uint64_t>
      replays_done_;  // Losses that each counterpart has replayed.
  const size_t counterpart_count_ = context_.counterparts().size();
};

}  // namespace bps

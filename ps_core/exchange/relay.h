// A relay stands between a host's ranks and the summing sites, for the stripes that its endpoint
// owns. So each chunk crosses the host's link once in each direction, however many ranks it has.
//
// For each chunk, the relay combines the ranks' pieces into the host's piece, and pushes that to
// the summing site, through the packer. Then it passes the result on to the ranks. The endpoint's
// own rank need not take part in the chunk.
//
// Each I/O thread owns one relay.
#pragma once

#include "ps_core/endpoint/context.h"
#include "ps_core/exchange/transfers.h"
#include "ps_core/recovery/replay_log.h"

namespace bps {

class Relay {
 public:
  // `own_transfers` are those of this endpoint's rank, which gets its results without a message.
  Relay(EndpointContext& context, Transfers& own_transfers)
      : context_(context), own_transfers_(own_transfers) {}

  void on_rank_piece(const Header& header, Piece piece);
  void on_result(uint32_t from, const Header& header, const Buffer& payload);
  void on_ack_request(uint32_t from);
  // Sends the substitutes the results that were kept from the lost server, and the pieces that it
  // had not answered.
  void on_server_lost(const ServerChange& change);

 private:
  // A host's piece whose result has not arrived yet.
  struct Push {
    Pieces ranks;  // The ranks' pieces, without their payloads.
    Header header;
    std::optional<ChunkSpec> spec;
    OutgoingChunk piece;  // Kept after sending only if it went to a spare, which may be lost.
    uint8_t density = HostResult::kFullDensity;
    const std::byte* dense_address = nullptr;  // Where the host's piece lay before it was packed.
    // A copy that starts on this host is not sent back here. Its bytes wait here instead.
    Buffer local_result;
    uint32_t sent_to = 0;  // An endpoint: the Route's destination, or its substitute.
    double sent_at = 0;
  };

  void push_plain(const Header& header, Pieces ranks, const Buffer& partial_result);
  void push_encoded(const Header& header, Pieces ranks);
  void start(const Header& header, Push push);
  void send(Push& push);
  uint32_t substitute_for(const Push& push) const;
  // In these two, `output` is where this endpoint's own rank wants the result, if it does.
  Lines read_result(uint32_t from, const Header& header, const Buffer& payload,
                    const Buffer& output);
  Buffer with_zeros(const Lines& result, const Push& push, Buffer output);
  void deliver(const Header& result, const Pieces& ranks, const Buffer& payload);

  EndpointContext& context_;
  Transfers& own_transfers_;
  Collector rank_pieces_;
  ChunkMap<Push> pushes_;
  ReplayLog replay_log_;
};

}  // namespace bps

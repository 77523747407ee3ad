#include "ps_core/exchange/relay.h"

#include "ps_core/thread.h"

namespace bps {
namespace {

// The share that `bytes` are of a chunk without packing, in the units of a HostResult.
uint8_t share_of(const Lines& chunk, size_t bytes) {
  const size_t dense_bytes = chunk.present.dense_bytes;
  if (bytes >= dense_bytes) return HostResult::kFullDensity;
  return static_cast<uint8_t>(HostResult::kFullDensity * bytes / dense_bytes);
}

uint8_t reported_density(const Lines& lines) { return share_of(lines, lines.values.size()); }

Header with(Header header, HostResult result) {
  result.write(header);
  return header;
}

}  // namespace

void Relay::on_rank_piece(const Header& header, Piece piece) {
  const Route route = Route::of(header);
  context_.expect_same_site(piece.from);
  piece.wants_result = route.wants_result;
  auto ranks = rank_pieces_.add(ChunkKey::of(header), route.ranks_here, std::move(piece));
  if (!ranks) return;
  if (route.is_encoded) return push_encoded(header, std::move(*ranks));
  if (route.hosts != 1) {
    // The host's sum goes into the pool, from which every van sends without a copy.
    const Buffer combined = context_.reducer.on_host(header, *ranks);
    return push_plain(header, std::move(*ranks), combined);
  }
  const Buffer result = context_.reducer.on_host(header, *ranks, own_transfers_.output_for(header));
  deliver(with(header, {HostResult::kFullDensity, 0}), *ranks, result);
}

void Relay::push_plain(const Header& header, Pieces ranks, const Buffer& partial_result) {
  bool is_wanted = false;
  for (Piece& piece : ranks) {
    is_wanted |= piece.wants_result;
    piece.payload = Buffer();
  }
  const bool has_result = is_wanted && header.op == Op::kCopy && !partial_result.empty();
  Route route = Route::of(header);
  route.wants_result = is_wanted && !has_result;

  Push push;
  push.ranks = std::move(ranks);
  push.header = header.as(Message::kPush);
  route.write(push.header);
  push.piece = Reducer::widens(header)
                   ? OutgoingChunk(partial_result)
                   : OutgoingChunk::of(partial_result, header.dtype, context_.pool);
  push.density = reported_density(push.piece.lines());
  push.dense_address = partial_result.data();
  if (has_result) push.local_result = partial_result;
  start(header, std::move(push));
}

void Relay::push_encoded(const Header& header, Pieces ranks) {
  const auto spec = spec_of(ranks);
  Push push;
  push.spec = *spec;
  const Buffer piece = context_.handlers.on_host(*spec, take_payloads(ranks));
  if (spec->ends_on_host()) return deliver(header, ranks, piece);
  push.piece = OutgoingChunk::of_encoded(piece, *spec, context_.pool);
  push.ranks = std::move(ranks);
  push.header = header.as(Message::kPush);
  start(header, std::move(push));
}

void Relay::start(const Header& header, Push push) {
  if (pushes_.empty()) context_.packer.end_pause();
  send(pushes_[ChunkKey::of(header)] = std::move(push));
}

uint32_t Relay::substitute_for(const Push& push) const {
  const ChunkKey chunk = ChunkKey::of(push.header);
  return context_.servers.substitute(push.header.stripe, mixed(chunk.flow, chunk.index));
}

void Relay::send(Push& push) {
  Header header = push.header;
  push.sent_at = now();
  push.sent_to = Route::of(header).destination;
  if (!context_.servers.serves(push.sent_to, header.server_version)) {
    push.sent_to = substitute_for(push);
  }
  const bool goes_to_spare = context_.topology.is_server(push.sent_to);
  if (goes_to_spare) header.ack_count = replay_log_.ack_count(push.sent_to);
  if (push.spec) context_.send_spec(push.sent_to, *push.spec);
  context_.packer.send(push.sent_to, header, push.piece);
  if (!goes_to_spare) push.piece = OutgoingChunk();
}

void Relay::on_ack_request(uint32_t from) {
  Header ack{Message::kAck};
  ack.ack_count = replay_log_.ack_count(from);
  context_.mesh.send(from, ack);
}

void Relay::on_server_lost(const ServerChange& change) {
  const uint32_t site = context_.topology.site_of(change.roster_index);
  const Site& lost = context_.topology.sites()[site];
  for (uint32_t i = 0; i < lost.endpoint_count(); ++i) {
    for (ReplayLog::Result& result : replay_log_.release(lost.first_endpoint + i)) {
      context_.mesh.send(result.substitute, result.header.as(Message::kReplayResult),
                         std::move(result.payload));
    }
  }
  for (auto& [chunk, push] : pushes_) {
    if (context_.site_of(push.sent_to) == site) send(push);
  }
  for (const uint32_t host : context_.counterparts()) {
    context_.mesh.send(host, {Message::kReplayDone});
  }
}

void Relay::on_result(uint32_t from, const Header& header, const Buffer& payload) {
  const auto entry = pushes_.extract(ChunkKey::of(header));
  if (entry.empty() || entry.mapped().sent_to != from) throw Garbled();
  const Push& push = entry.mapped();
  const uint64_t waited_ns = SiteResult::of(header).waited_ns;
  context_.mesh.note_transit(from, now() - push.sent_at - static_cast<double>(waited_ns) / 1e9);
  if (context_.topology.is_server(from)) {
    replay_log_.keep(from, {header, payload, substitute_for(push)});
  }
  const Buffer output = own_transfers_.output_for(header);
  const Lines result = read_result(from, header, payload, output);
  const uint8_t density = payload.empty() ? push.density : reported_density(result);
  deliver(with(header, {density, waited_ns, share_of(result, payload.size())}), push.ranks,
          push.local_result.empty() ? with_zeros(result, push, output) : push.local_result);
}

// A job outlives a spare server whose link is closed. But a result that is only half decoded has
// already overwritten the input from which the chunk could be summed again.
Lines Relay::read_result(uint32_t from, const Header& header, const Buffer& payload,
                         const Buffer& output) {
  try {
    return context_.packer.receive(from, header, payload, output);
  } catch (const Garbled&) {
    throw Failure(Cause::kPeerLost, context_.topology.member_at(from).name() +
                                        " sent a result that makes no sense. Check its log, and "
                                        "start again from a checkpoint.");
  }
}

Buffer Relay::with_zeros(const Lines& result, const Push& push, Buffer output) {
  if (result.are_all() || output.size() != result.present.dense_bytes) {
    return result.dense(context_.pool);
  }
  // A line that the sum lacks was zero in this host's piece too. So if that piece still lies in the
  // rank's output, the zeros need not be written again.
  const bool has_zeros = output.data() == push.dense_address;
  result.widen(Runs::all(output.size()), output.data(), has_zeros);
  return output;
}

void Relay::deliver(const Header& result, const Pieces& ranks, const Buffer& payload) {
  const auto needs_message = [this](const Piece& piece) {
    return piece.wants_result && piece.from != context_.self;
  };
  const bool goes_to_several = std::count_if(ranks.begin(), ranks.end(), needs_message) > 1;
  const Buffer shared = goes_to_several ? context_.mesh.share_on_host(payload) : payload;
  for (const Piece& piece : ranks) {
    if (piece.from == context_.self) {
      own_transfers_.on_result(result, piece.wants_result ? payload : Buffer());
    } else {
      context_.mesh.send(piece.from, result.as(Message::kHostResult),
                         piece.wants_result ? shared : Buffer());
    }
  }
}

}  // namespace bps

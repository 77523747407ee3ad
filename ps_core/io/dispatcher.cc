#include "ps_core/io/dispatcher.h"

namespace bps {
namespace {

bool has_route(Message message) {
  return message == Message::kMatchRequest || message == Message::kHostMatchRequest ||
         message == Message::kWithdrawal || message == Message::kRankPiece ||
         message == Message::kPush;
}

// Only these messages may exceed kMaxPayload by arriving in fragments. The payloads of the others
// are parsed into fields, which take more memory than their bytes.
bool carries_chunk(Message message) {
  return message == Message::kRankPiece || message == Message::kPush ||
         message == Message::kResult || message == Message::kHostResult ||
         message == Message::kReplayResult;
}

void check_route(const Topology& topology, const Header& header) {
  const Route route = Route::of(header);
  if (route.hosts == 0 || route.hosts > topology.hosts() || route.ranks_here == 0 ||
      route.ranks_here > topology.ranks() || route.destination >= topology.endpoints().size() ||
      header.stripe >= topology.stripes()) {
    throw Garbled();
  }
}

}  // namespace

Dispatcher::Dispatcher(EndpointContext& context, IoThreadOwner& owner)
    : context_(context),
      owner_(owner),
      pacer_(context.topology, context.site.io_thread_count),
      balancer_(context.topology, /*logs=*/context.self == 0),
      match_client_(context, pacer_,
                    [&owner](const auto& operation, Plan plan) {
                      owner.on_planned(operation, std::move(plan));
                    }),
      matcher_(context, pacer_, balancer_),
      transfers_(context, pacer_, balancer_),
      relay_(context, transfers_),
      aggregator_(context) {}

void Dispatcher::on_task(IoTask task) {
  switch (task.type) {
    case IoTask::kSubmit:
      return match_client_.submit(std::move(task.operation));
    case IoTask::kTransfer:
      return transfers_.start(task.operation, *task.plan);
    case IoTask::kResume:
      return;  // It is enough that the thread woke up: pump() comes next.
    case IoTask::kWithdraw:
      return match_client_.withdraw(*task.operation);
    case IoTask::kJoin:
      return match_client_.join();
    case IoTask::kChangeServer:
      return change_server(*task.change);
  }
}

void Dispatcher::change_server(const ServerChange& change) {
  context_.servers.apply(change);
  balancer_.set_present(context_.topology.site_of(change.roster_index),
                        change.kind == ServerChange::kLinked);
  if (change.kind == ServerChange::kReplaced) {
    context_.mesh.link_to(change.roster_index, change.server);
  }
  if (change.kind != ServerChange::kLost) return;
  context_.mesh.drop(change.roster_index);
  relay_.on_server_lost(change);
}

// A spare server's result must not be received into the tensor. The replay log has to keep the
// result. And if the server died halfway through sending it, the input would be half overwritten.
// Nor must a packed result, which is decoded into the tensor.
Buffer Dispatcher::destination(uint32_t from, const Header& header) {
  if (header.message != Message::kResult || context_.topology.is_server(from) ||
      Packing::of(header).is_packed) {
    return {};
  }
  return transfers_.output_for(header);
}

void Dispatcher::on_message(uint32_t from, const Header& header, Buffer payload) {
  if (payload.size() > kMaxPayload && !carries_chunk(header.message)) throw Garbled();
  if (has_route(header.message)) check_route(context_.topology, header);
  switch (header.message) {
    case Message::kMatchRequest:
      return matcher_.on_request(from, header, std::move(payload));
    case Message::kHostMatchRequest:
      return matcher_.on_host_request(from, header, std::move(payload));
    case Message::kWithdrawal:
      return matcher_.on_withdrawal(from, header, std::move(payload));
    case Message::kHostWithdrawal:
      return matcher_.on_host_withdrawal(from, header, std::move(payload));
    case Message::kHostAnswer:
      return matcher_.on_host_answer(header, payload);
    case Message::kAnswer:
      return match_client_.on_answer(header, std::move(payload));
    case Message::kJoined:
      return matcher_.on_joined(from, header);
    case Message::kHostJoined:
      return matcher_.on_host_joined(from, header);
    case Message::kRankPiece:
      return relay_.on_rank_piece(header, piece_from(from, header, std::move(payload)));
    case Message::kPush:
      return aggregator_.on_push(header, piece_from(from, header, std::move(payload)),
                                 transfers_.output_for(header));
    case Message::kChunkSpec:
      return on_chunk_spec(from, std::move(payload));
    case Message::kResult:
      return relay_.on_result(from, header, payload);
    case Message::kHostResult:
      return transfers_.on_result(header, payload);
    case Message::kAckRequest:
      return relay_.on_ack_request(from);
    case Message::kAck:
      return aggregator_.on_ack(from, header);
    case Message::kReplayResult:
      return aggregator_.on_replay_result(from, header, std::move(payload));
    case Message::kReplayDone:
      return aggregator_.on_replay_done(from);
    default:
      throw Garbled();
  }
}

void Dispatcher::on_chunk_spec(uint32_t from, Buffer payload) {
  const auto spec = Reader(std::move(payload)).get<ChunkSpec>();
  spec.check();
  specs_[from] = std::make_shared<ChunkSpec>(spec);
}

Piece Dispatcher::piece_from(uint32_t from, const Header& header, Buffer payload) {
  Piece piece{from, std::move(payload)};
  if (Route::of(header).is_encoded) {
    piece.spec = std::move(specs_[from]);
  } else if (piece.payload.size() > kMaxPayload) {
    throw Garbled();
  }
  return piece;
}

}  // namespace bps

#include "ps_core/data/dispatcher.h"

namespace bps {
namespace {

bool has_route(Message message) {
  return message == Message::kOffer || message == Message::kHostOffer ||
         message == Message::kWithdrawal || message == Message::kPart || message == Message::kPush;
}

// Fields grow as they are read, so only these may come in fragments.
bool carries_chunk(Message message) {
  return message == Message::kPart || message == Message::kPush || message == Message::kResult ||
         message == Message::kHostResult || message == Message::kRescue;
}

void check_route(const Topology& topology, const Header& header) {
  const Route route = Route::of(header);
  if (route.hosts == 0 || route.hosts > topology.hosts() || route.ranks_here == 0 ||
      route.ranks_here > topology.ranks() || route.meeting_point >= topology.endpoints().size() ||
      route.form > Form::kParcel || header.stripe >= topology.stripes()) {
    throw Garbled();
  }
}

}  // namespace

Dispatcher::Dispatcher(Post& post, Lane::Owner& owner)
    : post_(post),
      owner_(owner),
      pacer_(post.topology, post.site.lanes),
      balancer_(post.topology, post.self == 0),
      bidder_(post, pacer_,
              [&owner](const auto& operation, Plan plan) {
                owner.on_planned(operation, std::move(plan));
              }),
      matcher_(post, pacer_, balancer_),
      transfers_(post, pacer_, balancer_),
      relay_(post, transfers_),
      aggregator_(post),
      store_client_(post),
      store_server_(post) {}

void Dispatcher::begin(Lane::Task task) {
  switch (task.step) {
    case Lane::Task::kSubmit:
      if (is_for_store(task.operation->signature.kind)) return store_client_.submit(task.operation);
      return bidder_.submit(std::move(task.operation));
    case Lane::Task::kTransfer:
      return transfers_.start(task.operation, *task.plan);
    case Lane::Task::kResume:
      return;  // The pump comes next.
    case Lane::Task::kWithdraw:
      return bidder_.withdraw(*task.operation);
    case Lane::Task::kJoin:
      return bidder_.join();
    case Lane::Task::kChangeServer:
      return change_server(*task.change);
  }
}

void Dispatcher::change_server(const ServerChange& change) {
  post_.spares.apply(change);
  balancer_.set_present(post_.topology.site_of(change.seat), change.kind == ServerChange::kLinked);
  if (change.kind == ServerChange::kReplaced) post_.mesh.link_to(change.seat, change.server);
  if (change.kind != ServerChange::kLost) return;
  post_.mesh.drop(change.seat);
  store_client_.on_server_lost(change);
  relay_.on_server_lost(change);
}

// A spare's result does not land in the tensor. It has to be kept, and half of one would spoil the
// input.
Buffer Dispatcher::destination(uint32_t from, const Header& header) {
  if (header.message == Message::kValue) return store_client_.output_for(header);
  if (header.message != Message::kResult || post_.topology.is_server(from)) return {};
  return transfers_.output_for(header);
}

void Dispatcher::on_message(uint32_t from, const Header& header, Buffer payload) {
  if (payload.size() > kMaxPayload && !carries_chunk(header.message)) throw Garbled();
  if (has_route(header.message)) check_route(post_.topology, header);
  switch (header.message) {
    case Message::kOffer:
      return matcher_.on_offer(from, header, std::move(payload));
    case Message::kHostOffer:
      return matcher_.on_host_offer(from, header, std::move(payload));
    case Message::kWithdrawal:
      return matcher_.on_withdrawal(from, header, std::move(payload));
    case Message::kHostWithdrawal:
      return matcher_.on_host_withdrawal(from, header, std::move(payload));
    case Message::kHostAnswer:
      return matcher_.on_host_answer(header, payload);
    case Message::kAnswer:
      return bidder_.on_answer(header, std::move(payload));
    case Message::kJoined:
      return matcher_.on_joined(from, header);
    case Message::kHostJoined:
      return matcher_.on_host_joined(from, header);
    case Message::kPart:
      return relay_.on_part(header, piece_from(from, header, std::move(payload)));
    case Message::kPush:
      return aggregator_.on_push(header, piece_from(from, header, std::move(payload)),
                                 transfers_.output_for(header));
    case Message::kRecipe:
      return on_recipe(from, std::move(payload));
    case Message::kResult:
      return relay_.on_result(from, header, payload);
    case Message::kHostResult:
      return transfers_.on_result(header, payload);
    case Message::kAskTally:
      return relay_.on_tally_asked(from);
    case Message::kTally:
      return aggregator_.on_tally(from, header);
    case Message::kRescue:
      return aggregator_.on_rescue(from, header, std::move(payload));
    case Message::kRedone:
      return aggregator_.on_redone(from);
    case Message::kPut:
      return store_server_.on_put(from, header, std::move(payload));
    case Message::kGet:
      return store_server_.on_get(from, header);
    case Message::kStored:
    case Message::kValue:
    case Message::kNoValue:
      return store_client_.on_reply(header, payload);
    default:
      throw Garbled();
  }
}

void Dispatcher::on_recipe(uint32_t from, Buffer payload) {
  const auto recipe = Reader(std::move(payload)).get<Recipe>();
  recipe.check();
  recipes_[from] = std::make_shared<Recipe>(recipe);
}

Piece Dispatcher::piece_from(uint32_t from, const Header& header, Buffer payload) {
  Piece piece{from, std::move(payload)};
  if (Route::of(header).form == Form::kParcel) {
    piece.recipe = std::move(recipes_[from]);
  } else if (piece.payload.size() > kMaxPayload) {
    throw Garbled();
  }
  return piece;
}

}  // namespace bps

#include "ps_core/match/match_client.h"

#include <algorithm>

#include "transports/wire.h"

namespace bps {
namespace {

// Eager tensors bypass the window, and wait in the memory of other endpoints. So a client may have
// only this many eager bytes unanswered. Further tensors get a plan.
constexpr size_t kEagerBudget = size_t{256} << 10;
// An eager allgather's blocks and bytes must fit in one message together.
constexpr size_t kMaxRanksInEagerGather = 4096;
constexpr uint32_t kMinPlannedChunk = 8192;

}  // namespace

uint32_t stripe_of(const Topology& topology, const Operation& operation) {
  const uint64_t hash = hash_of(operation.group->key(), operation.name);
  return static_cast<uint32_t>(hash % topology.stripes());
}

bool MatchClient::may_be_eager(const Operation& operation) const {
  const Kind kind = operation.signature.kind;
  const size_t bytes = operation.bytes;
  if (kind == Kind::kJoin) return true;
  if (kind == Kind::kAllToAll || operation.supplied < bytes) return false;
  if (operation.spec.service != Service::kNone) return false;
  if (eager_bytes_ + bytes > kEagerBudget) return false;
  const size_t ranks = operation.group->size();
  if (kind != Kind::kAllGather) return bytes <= pacer_.eager_bytes();
  return bytes * ranks <= 2 * pacer_.eager_bytes() && ranks <= kMaxRanksInEagerGather;
}

uint32_t MatchClient::matcher_for(const Operation& operation) const {
  return context_.site.owner(stripe_of(context_.topology, operation));
}

Header MatchClient::header_for(const Operation& operation) const {
  const Group& group = *operation.group;
  const uint64_t hash = hash_of(group.key(), operation.name);
  const Site& home = context_.topology.sites()[group.hosts()[(hash >> 32) % group.hosts().size()]];
  Header header{Message::kMatchRequest, operation.signature.op, operation.signature.dtype()};
  RequestId{operation.sequence}.write(header);
  Route route;
  route.destination = home.owner(stripe_of(context_.topology, operation));
  route.hosts = static_cast<uint32_t>(group.hosts().size());
  route.ranks_here = group.ranks_on(context_.where.site);
  route.shared_hosts = group.max_ranks_per_host() > 1;
  route.whole_job = group.key() == Group::kWholeJob;
  route.write(header);
  return header;
}

void MatchClient::submit(std::shared_ptr<Operation> operation) {
  if (operation->unwanted) return context_.operation_table.complete_withdrawn(*operation);
  const Signature& signature = operation->signature;
  const uint64_t group = operation->group->key();
  MatchRequest request;
  request.key = {group, group == Group::kWholeJob ? joins_ : 0, operation->name};
  request.priority = operation->priority;
  request.sequence = operation->sequence;
  request.eager = may_be_eager(*operation);
  request.variants.push_back({signature, context_.rank});
  request.blocks = operation->own_blocks();
  const size_t eager_bytes = request.eager ? operation->bytes : 0;
  const bool contributes = signature.kind != Kind::kBroadcast || signature.root == context_.rank;
  Buffer data(operation->input, contributes ? eager_bytes : 0, nullptr);
  if (!operation->sends_as_it_is()) {
    data = context_.pool.take(data.size());
    operation->read_input(0, data.size(), data.data());
  }
  context_.mesh.send(matcher_for(*operation), header_for(*operation),
                     Writer(request).finish(context_.pool, data));
  eager_bytes_ += eager_bytes;
  unanswered_.emplace(request.sequence,
                      Unanswered{std::move(operation), request.key.joins, eager_bytes});
}

void MatchClient::withdraw(const Operation& operation) {
  const auto found = unanswered_.find(operation.sequence);
  if (found == unanswered_.end()) return;
  const MatchKey key{operation.group->key(), found->second.joins, operation.name};
  context_.mesh.send(matcher_for(operation), header_for(operation).as(Message::kWithdrawal),
                     Writer(key).finish(context_.pool));
}

void MatchClient::join() {
  const Header header = JoinCount{++joins_}.header(Message::kJoined);
  for (uint32_t local_index = 0; local_index < context_.site.size(); ++local_index) {
    context_.mesh.send(context_.site.endpoint(local_index, context_.where.io_thread), header);
  }
}

void MatchClient::on_answer(const Header& header, Buffer payload) {
  const auto [request_id, outcome] = Answer::of(header);
  const auto entry = unanswered_.extract(request_id);
  if (entry.empty()) throw Garbled();
  const std::shared_ptr<Operation>& operation = entry.mapped().operation;
  eager_bytes_ -= entry.mapped().eager_bytes;
  if (outcome == MatchOutcome::kWithdrawn) {
    return context_.operation_table.complete_withdrawn(*operation);
  }
  operation->matched = true;
  if (outcome == MatchOutcome::kResult) {
    write_eager_result(*operation, std::move(payload));
    context_.operation_table.complete(*operation);
  } else if (outcome == MatchOutcome::kPlan) {
    if (operation->signature.kind == Kind::kJoin) throw Garbled();
    Plan plan = read_plan(std::move(payload));
    operation->make_room(plan.blocks);
    on_plan_(operation, std::move(plan));
  } else {
    const auto text = Reader(std::move(payload)).get<std::string>();
    context_.operation_table.complete(*operation, Failure(Cause::kMismatch, text));
  }
}

void MatchClient::write_eager_result(Operation& operation, Buffer payload) {
  if (operation.signature.kind != Kind::kAllGather) {
    if (payload.size() != operation.bytes) throw Garbled();
    operation.make_room({});
    return operation.write_output(0, operation.output_bytes, payload.data() + operation.own_part());
  }
  // An allgather's bytes come in the order in which the requests were merged, which `blocks` gives.
  Reader reader(std::move(payload));
  const auto blocks = reader.get<std::vector<Block>>();
  operation.make_room(blocks);
  std::vector<size_t> starts{0};
  for (const int64_t rows : operation.received) {
    starts.push_back(starts.back() + static_cast<size_t>(rows) * operation.signature.row_bytes());
  }
  const Buffer data = reader.rest();
  size_t taken = 0;
  for (const Block& block : blocks) {
    const size_t index = operation.group->index_of(block.from);
    const size_t size = starts[index + 1] - starts[index];
    if (size > data.size() - taken) throw Garbled();
    operation.write_output(starts[index], size, data.data() + taken);
    taken += size;
  }
}

Plan MatchClient::read_plan(Buffer payload) const {
  auto plan = Reader(std::move(payload)).get<Plan>();
  if (plan.chunk_bytes < kMinPlannedChunk || plan.chunk_bytes > kMaxPayload ||
      (!plan.speeds.empty() && plan.speeds.size() != context_.topology.servers()) ||
      std::count(plan.absent.begin(), plan.absent.end(), context_.rank) != 0) {
    throw Garbled();
  }
  return plan;
}

}  // namespace bps

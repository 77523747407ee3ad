#include "ps_core/data/bidder.h"

#include <algorithm>

#include "transports/wire.h"

namespace bps {
namespace {

// Eager tensors bypass the window and wait in others' memory, so only this much may be out.
constexpr size_t kEagerBudget = size_t{256} << 10;
constexpr size_t kMostRanksInEagerGather = 4096;  // Its blocks and its bytes share one message.
constexpr uint32_t kSmallestPlannedChunk = 8192;

}  // namespace

uint32_t stripe_of(const Topology& topology, const Operation& operation) {
  const uint64_t hash = hash_of(operation.group->key(), operation.name);
  return static_cast<uint32_t>(hash % topology.stripes());
}

bool Bidder::may_be_eager(const Operation& operation) const {
  const Kind kind = operation.signature.kind;
  const size_t bytes = operation.bytes;
  if (kind == Kind::kJoin) return true;
  if (kind == Kind::kAllToAll || operation.supplied < bytes) return false;
  if (operation.recipe.service != Service::kNone) return false;
  if (eager_bytes_ + bytes > kEagerBudget) return false;
  const size_t ranks = operation.group->size();
  if (kind != Kind::kAllGather) return bytes <= pacer_.eager_bytes();
  return bytes * ranks <= 2 * pacer_.eager_bytes() && ranks <= kMostRanksInEagerGather;
}

Header Bidder::header_for(const Operation& operation) const {
  const Group& group = *operation.group;
  const uint64_t hash = hash_of(group.key(), operation.name);
  const Site& home = post_.topology.sites()[group.hosts()[(hash >> 32) % group.hosts().size()]];
  Header header{Message::kOffer, operation.signature.op, operation.signature.dtype()};
  header.id = operation.sequence;
  Route{home.owner(stripe_of(post_.topology, operation)),
        static_cast<uint32_t>(group.hosts().size()), group.ranks_on(post_.where.site),
        group.most_on_a_host() > 1, group.key() == Group::kWholeJob}
      .write(header);
  return header;
}

void Bidder::submit(std::shared_ptr<Operation> operation) {
  if (operation->unwanted) return post_.ledger.complete_withdrawn(*operation);
  const Signature& signature = operation->signature;
  const uint64_t group = operation->group->key();
  const Offer offer{{group, group == Group::kWholeJob ? joins_ : 0, operation->name},
                    operation->priority,
                    operation->sequence,
                    may_be_eager(*operation),
                    {{signature, post_.rank}},
                    operation->own_blocks(),
                    {}};
  const size_t eager_bytes = offer.eager ? operation->bytes : 0;
  const bool contributes = signature.kind != Kind::kBroadcast || signature.root == post_.rank;
  Buffer data(operation->input, contributes ? eager_bytes : 0, nullptr);
  if (!operation->sends_as_it_is()) {
    data = post_.pool.take(data.size());
    operation->read_input(0, data.size(), data.data());
  }
  post_.mesh.send(post_.site.owner(stripe_of(post_.topology, *operation)), header_for(*operation),
                  Writer(offer).finish(post_.pool, data));
  eager_bytes_ += eager_bytes;
  submitted_.emplace(offer.sequence,
                     Submitted{std::move(operation), offer.topic.joins, eager_bytes});
}

void Bidder::withdraw(const Operation& operation) {
  const auto found = submitted_.find(operation.sequence);
  if (found == submitted_.end()) return;
  const Topic topic{operation.group->key(), found->second.joins, operation.name};
  post_.mesh.send(post_.site.owner(stripe_of(post_.topology, operation)),
                  header_for(operation).as(Message::kWithdrawal), Writer(topic).finish(post_.pool));
}

void Bidder::join() {
  Header header{Message::kJoined};
  header.id = ++joins_;
  for (uint32_t position = 0; position < post_.site.size(); ++position) {
    post_.mesh.send(post_.site.endpoint(position, post_.where.lane), header);
  }
}

void Bidder::on_answer(const Header& header, Buffer payload) {
  const auto submitted = submitted_.extract(header.id);
  if (submitted.empty()) throw Garbled();
  const std::shared_ptr<Operation>& operation = submitted.mapped().operation;
  eager_bytes_ -= submitted.mapped().eager_bytes;
  const auto verdict = static_cast<Verdict>(header.detail);
  if (verdict == Verdict::kWithdrawn) return post_.ledger.complete_withdrawn(*operation);
  operation->matched = true;
  if (verdict == Verdict::kResult) {
    take_result(*operation, std::move(payload));
    post_.ledger.complete(*operation);
  } else if (verdict == Verdict::kPlan) {
    if (operation->signature.kind == Kind::kJoin) throw Garbled();
    Plan plan = read_plan(std::move(payload));
    operation->make_room(plan.blocks);
    planned_(operation, std::move(plan));
  } else {
    const auto text = Reader(std::move(payload)).get<std::string>();
    post_.ledger.complete(*operation, Failure(Cause::kMismatch, text));
  }
}

void Bidder::take_result(Operation& operation, Buffer payload) {
  if (operation.signature.kind != Kind::kAllGather) {
    if (payload.size() != operation.bytes) throw Garbled();
    operation.make_room({});
    return operation.write_output(0, operation.output_bytes, payload.data() + operation.own_part());
  }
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
    const size_t member = operation.group->index_of(block.from);
    const size_t size = starts[member + 1] - starts[member];
    if (size > data.size() - taken) throw Garbled();
    operation.write_output(starts[member], size, data.data() + taken);
    taken += size;
  }
}

Plan Bidder::read_plan(Buffer payload) const {
  auto plan = Reader(std::move(payload)).get<Plan>();
  const size_t servers = post_.topology.sites().size() - post_.topology.hosts();
  if (plan.chunk_bytes < kSmallestPlannedChunk || plan.chunk_bytes > kMaxPayload ||
      (!plan.speeds.empty() && plan.speeds.size() != servers) ||
      std::count(plan.absent.begin(), plan.absent.end(), post_.rank) != 0) {
    throw Garbled();
  }
  return plan;
}

}  // namespace bps

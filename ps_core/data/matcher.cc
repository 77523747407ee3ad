#include "ps_core/data/matcher.h"

#include <algorithm>

#include "ps_core/thread.h"
#include "transports/wire.h"

namespace bps {
namespace {

// Eager tensors bypass the window and wait in others' memory, so only this much may be out.
constexpr size_t kEagerBudget = size_t{256} << 10;
constexpr uint32_t kSmallestPlannedChunk = 8192;
constexpr int kPlanCounterBits = 40;

uint64_t hash_of(const std::string& name) {  // FNV-1a, with its high bits mixed down.
  uint64_t hash = 0xcbf29ce484222325;
  for (const char character : name) hash = (hash ^ static_cast<uint8_t>(character)) * 0x100000001b3;
  hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

DType dtype_of(const Signature& signature) {
  return signature.type.dtype().value_or(DType::kUInt8);
}

}  // namespace

uint32_t stripe_of(const Topology& topology, const std::string& name) {
  return static_cast<uint32_t>(hash_of(name) % topology.stripes());
}

void Matcher::submit(std::shared_ptr<Operation> operation) {
  const Signature& signature = operation->signature;
  const size_t bytes = operation->bytes;
  const bool eager = bytes <= pacer_.eager_bytes() && eager_bytes_ + bytes <= kEagerBudget;
  const bool contributes = signature.kind != Kind::kBroadcast || signature.root == post_.rank;
  const Offer offer{
      operation->name, operation->priority, operation->sequence, eager, {{signature, post_.rank}}};
  Header header{Message::kOffer};
  header.id = operation->sequence;
  const Buffer data(operation->input, eager && contributes ? bytes : 0, nullptr);
  post_.mesh.send(post_.site.owner(stripe_of(post_.topology, offer.name)), header,
                  Writer(offer).finish(post_.pool, data));
  submitted_.emplace(header.id, Submitted{std::move(operation), eager ? bytes : 0});
  if (eager) eager_bytes_ += bytes;
}

std::optional<Matcher::Meeting> Matcher::attend(Meetings& meetings, size_t contributors,
                                                size_t contributor, const Asker& asker,
                                                Buffer payload) {
  Reader reader(std::move(payload));
  const auto offer = reader.get<Offer>();
  if (offer.opinions.empty()) throw Garbled();
  const auto [entry, first] = meetings.try_emplace(offer.name);
  Meeting& meeting = entry->second;
  Offer& merged = meeting.merged;
  if (first) {
    merged = offer;
    meeting.pieces.resize(contributors);
  } else {
    merged.priority = std::max(merged.priority, offer.priority);
    merged.sequence = std::max(merged.sequence, offer.sequence);
    for (const Opinion& opinion : offer.opinions) merge(merged.opinions, opinion);
    merged.eager &= offer.eager && merged.opinions.size() == 1;
  }
  if (merged.eager) meeting.pieces[contributor] = reader.rest();
  meeting.askers.push_back(asker);
  if (meeting.askers.size() < contributors) return std::nullopt;
  return std::move(meetings.extract(entry).mapped());
}

void Matcher::on_offer(uint32_t from, const Header& header, Buffer payload) {
  auto meeting = attend(on_host_, post_.site.size(), post_.position_of(from), {from, header.id},
                        std::move(payload));
  if (!meeting) return;
  const Offer& offer = meeting->merged;
  const Signature& signature = offer.opinions[0].signature;
  const Buffer partial =
      offer.eager ? post_.reducer.on_host(signature.kind, dtype_of(signature), meeting->pieces)
                  : Buffer();
  if (post_.topology.hosts() == 1) return answer(*meeting, Message::kAnswer, partial);
  const Site& home = post_.topology.sites()[(hash_of(offer.name) >> 32) % post_.topology.hosts()];
  Header forward{Message::kHostOffer};
  forward.id = next_token_++;
  post_.mesh.send(home.owner(stripe_of(post_.topology, offer.name)), forward,
                  Writer(offer).finish(post_.pool, partial));
  forwarded_.emplace(forward.id, std::move(meeting->askers));
}

void Matcher::on_host_offer(uint32_t from, const Header& header, Buffer payload) {
  const auto meeting = attend(at_home_, post_.topology.hosts(), post_.host_of(from),
                              {from, header.id}, std::move(payload));
  if (!meeting) return;
  const Signature& signature = meeting->merged.opinions[0].signature;
  answer(*meeting, Message::kHostAnswer,
         meeting->merged.eager
             ? post_.reducer.across_hosts(signature.kind, dtype_of(signature), meeting->pieces)
             : Buffer());
}

void Matcher::answer(const Meeting& meeting, Message message, const Buffer& result) {
  const Offer& offer = meeting.merged;
  Header header{message};
  if (offer.eager) {
    header.detail = kResult;
    tell(meeting.askers, header, result);
  } else if (offer.opinions.size() == 1) {
    header.detail = kPlan;
    tell(meeting.askers, header, Writer(make_plan(offer)).finish(post_.pool));
  } else {
    header.detail = kMismatch;
    tell(meeting.askers, header,
         Writer(describe_mismatch(offer.name, offer.opinions)).finish(post_.pool));
  }
}

Plan Matcher::make_plan(const Offer& offer) {
  Plan plan{uint64_t{post_.self} << kPlanCounterBits | plans_++, offer.priority, offer.sequence, 0,
            balancer_.speeds(now())};
  const std::vector<double> shares = shares_of_sum(post_.topology, plan.speeds);
  plan.chunk_bytes = pacer_.chunk_bytes(*std::max_element(shares.begin(), shares.end()));
  const Signature& signature = offer.opinions[0].signature;
  if (post_.reducer.widens(signature.kind, dtype_of(signature))) {
    plan.chunk_bytes = std::min<uint32_t>(plan.chunk_bytes, kMaxPayload / kMaxWidening);
  }
  return plan;
}

void Matcher::tell(const std::vector<Asker>& askers, Header header, const Buffer& payload) {
  for (const Asker& asker : askers) {
    header.id = asker.token;
    post_.mesh.send(asker.endpoint, header, payload);
  }
}

void Matcher::on_host_answer(const Header& header, const Buffer& payload) {
  const auto askers = forwarded_.extract(header.id);
  if (askers.empty()) throw Garbled();
  tell(askers.mapped(), header.as(Message::kAnswer), payload);
}

void Matcher::on_answer(const Header& header, Buffer payload) {
  const auto submitted = submitted_.extract(header.id);
  if (submitted.empty()) throw Garbled();
  const std::shared_ptr<Operation>& operation = submitted.mapped().operation;
  eager_bytes_ -= submitted.mapped().eager_bytes;
  operation->matched = true;
  if (header.detail == kResult) {
    if (payload.size() != operation->bytes) throw Garbled();
    if (!payload.empty()) std::memcpy(operation->output, payload.data(), payload.size());
    post_.ledger.complete(*operation);
  } else if (header.detail == kPlan) {
    const auto plan = Reader(std::move(payload)).get<Plan>();
    const size_t servers = post_.topology.sites().size() - post_.topology.hosts();
    if (plan.chunk_bytes < kSmallestPlannedChunk || plan.chunk_bytes > kMaxPayload ||
        (!plan.speeds.empty() && plan.speeds.size() != servers)) {
      throw Garbled();
    }
    planned_(operation, plan);
  } else {
    const auto text = Reader(std::move(payload)).get<std::string>();
    post_.ledger.complete(*operation, Failure(Cause::kMismatch, text));
  }
}

}  // namespace bps

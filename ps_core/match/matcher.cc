#include "ps_core/match/matcher.h"

#include <algorithm>
#include <unordered_set>

#include "ps_core/thread.h"
#include "transports/wire.h"

namespace bps {
namespace {

// A plan's id is the number of the endpoint that made it, followed by a counter of this many bits.
constexpr int kPlanCounterBits = 40;

template <typename Participants>
auto find_participant(Participants& match, uint32_t from, uint64_t request_id) {
  return std::find_if(match.begin(), match.end(), [&](const auto& participant) {
    return participant.from == from && participant.request_id() == request_id;
  });
}

// The size needs a check here. Requests that each fit in a message may no longer fit once they are
// merged, or quoted in a refusal.
template <typename T>
Buffer payload_of(const T& fields, Pool& pool, const Buffer& tail = {}) {
  const Writer writer(fields);
  if (writer.size() + tail.size() > kMaxPayload) throw Garbled();
  return writer.finish(pool, tail);
}

}  // namespace

void Matcher::on_request(uint32_t from, const Header& header, Buffer payload) {
  context_.expect_same_site(from);
  finish_if_complete(on_host_, add_participant(on_host_, from, header, std::move(payload)));
}

void Matcher::on_host_request(uint32_t from, const Header& header, Buffer payload) {
  context_.expect_worker_host(from);
  finish_if_complete(at_home_, add_participant(at_home_, from, header, std::move(payload)));
}

Matcher::PendingMatches::iterator Matcher::add_participant(Level& level, uint32_t from,
                                                           const Header& header,
                                                           Buffer payload) const {
  Reader reader(std::move(payload));
  auto request = reader.get<MatchRequest>();
  request.check(context_.topology.ranks(), kMaxNameBytes);
  const auto entry = level.pending.try_emplace(request.key).first;
  Buffer data = request.eager ? reader.rest() : Buffer();
  entry->second.push_back({from, header, std::move(request), std::move(data)});
  return entry;
}

void Matcher::finish_if_complete(Level& level, PendingMatches::iterator entry) {
  const auto merged = merge_if_complete(level, entry->second);
  if (!merged) return;
  PendingMatch match = std::move(level.pending.extract(entry).mapped());
  const Buffer result = merged->eager ? combine_eager_data(level, match, *merged) : Buffer();
  if (is_of_ranks(level) && Route::of(match[0].header).hosts != 1) {
    forward(std::move(match), *merged, result);
  } else {
    answer_all(level, match, *merged, result);
  }
}

std::optional<MatchRequest> Matcher::merge_if_complete(const Level& level,
                                                       const PendingMatch& match) const {
  const Route route = Route::of(match[0].header);
  const uint32_t expected = is_of_ranks(level) ? route.ranks_here : route.hosts;
  std::vector<int32_t> absent;
  if (match.size() < expected && !all_missing_have_joined(level, match, absent)) {
    return std::nullopt;
  }
  MatchRequest merged = match[0].request;
  for (size_t i = 1; i < match.size(); ++i) merged.merge(match[i].request);
  merged.absent.insert(merged.absent.end(), absent.begin(), absent.end());
  return merged;
}

// A sender is excused if it has called join() more often than the requests' senders had.
bool Matcher::all_missing_have_joined(const Level& level, const PendingMatch& match,
                                      std::vector<int32_t>& absent) const {
  const MatchKey& key = match[0].request.key;
  if (key.group != Group::kWholeJob || level.max_joins <= key.joins) return false;
  const bool of_ranks = is_of_ranks(level);
  const uint32_t senders = of_ranks ? context_.site.size() : context_.topology.hosts();
  // The usual case can be ruled out by counting, without the search below.
  if (level.max_joins == key.joins + 1 && match.size() + level.senders_at_max_joins < senders) {
    return false;
  }
  std::unordered_set<uint32_t> present;
  for (const Participant& participant : match) present.insert(participant.from);
  const auto stripe =
      static_cast<uint32_t>(hash_of(key.group, key.name) % context_.topology.stripes());
  for (uint32_t i = 0; i < senders; ++i) {
    const Site& site = of_ranks ? context_.site : context_.topology.sites()[i];
    const uint32_t sender =
        of_ranks ? site.endpoint(i, context_.where.io_thread) : site.owner(stripe);
    if (present.count(sender) != 0) continue;
    const auto joins = level.joins.find(sender);
    if (joins == level.joins.end() || joins->second <= key.joins) return false;
    const auto first = site.members.begin() + (of_ranks ? i : 0);
    absent.insert(absent.end(), first, of_ranks ? first + 1 : site.members.end());
  }
  return true;
}

Buffer Matcher::combine_eager_data(const Level& level, const PendingMatch& match,
                                   const MatchRequest& merged) {
  // The data of a join() is the caller's rank, and its result is the rank that came last.
  if (merged.signature().kind == Kind::kJoin) return match.back().data;
  if (merged.signature().kind == Kind::kAllGather) {
    size_t size = 0;
    for (const Participant& participant : match) size += participant.data.size();
    if (size > kMaxPayload / 2) throw Garbled();
    Buffer all = context_.pool.take(size);
    std::byte* end = all.data();
    for (const Participant& participant : match) {
      end = std::copy_n(participant.data.data(), participant.data.size(), end);
    }
    return all;
  }
  const bool of_ranks = is_of_ranks(level);
  Pieces pieces;
  pieces.reserve(match.size());
  for (const Participant& participant : match) {
    const uint32_t ranks = of_ranks ? 1 : Route::of(participant.header).ranks_here;
    pieces.push_back({participant.from, participant.data, ranks});
  }
  sort_by_sender(pieces);
  return of_ranks ? context_.reducer.on_host(match[0].header, pieces)
                  : context_.reducer.across_hosts(match[0].header, pieces);
}

void Matcher::forward(PendingMatch match, const MatchRequest& merged,
                      const Buffer& partial_result) {
  const uint64_t request_id = next_request_id_++;
  Header header = match[0].header.as(Message::kHostMatchRequest);
  RequestId{request_id}.write(header);
  Route route = Route::of(header);
  route.ranks_here = static_cast<uint32_t>(match.size());  // Without the absent ranks.
  route.write(header);
  context_.mesh.send(route.destination, header, payload_of(merged, context_.pool, partial_result));
  forwarded_.emplace(request_id, std::move(match));
}

void Matcher::answer_all(const Level& level, const PendingMatch& match, const MatchRequest& merged,
                         const Buffer& result) {
  const auto answer_alike = [&](MatchOutcome outcome, const Buffer& payload) {
    for (const Participant& participant : match) answer(level, participant, outcome, payload);
  };
  const Kind kind = merged.signature().kind;
  if (const std::string refusal = merged.refusal(); !refusal.empty()) {
    return answer_alike(MatchOutcome::kRefusal, payload_of(refusal, context_.pool));
  }
  if (merged.eager && kind == Kind::kAllGather) {
    return answer_alike(MatchOutcome::kResult, payload_of(merged.blocks, context_.pool, result));
  }
  if (merged.eager) return answer_alike(MatchOutcome::kResult, result);
  Plan plan = make_plan(match, merged);
  if (kind != Kind::kAllToAll) {
    plan.blocks = merged.blocks;
    return answer_alike(MatchOutcome::kPlan, payload_of(plan, context_.pool));
  }
  // An all-to-all has a block for each pair of ranks, so each host gets only those that come to it.
  std::unordered_map<uint32_t, std::vector<Block>> by_host;
  for (const Block& block : merged.blocks) {
    if (static_cast<uint32_t>(block.to) >= context_.topology.ranks()) throw Garbled();
    by_host[context_.topology.site_of(static_cast<uint32_t>(block.to))].push_back(block);
  }
  for (const Participant& participant : match) {
    plan.blocks = by_host[context_.site_of(participant.from)];
    answer(level, participant, MatchOutcome::kPlan, payload_of(plan, context_.pool));
  }
}

void Matcher::answer(const Level& level, const Participant& participant, MatchOutcome outcome,
                     Buffer payload) {
  const Message message = is_of_ranks(level) ? Message::kAnswer : Message::kHostAnswer;
  context_.mesh.send(participant.from, Answer{participant.request_id(), outcome}.header(message),
                     std::move(payload));
}

Plan Matcher::make_plan(const PendingMatch& match, const MatchRequest& merged) {
  Plan plan;
  plan.id = uint64_t{context_.self} << kPlanCounterBits | plans_made_++;
  plan.priority = merged.priority;
  plan.sequence = merged.sequence;
  plan.absent = merged.absent;
  plan.server_version = context_.servers.server_version();
  // The participants are either all on one host, or each on a host of its own.
  std::vector<uint32_t> hosts;
  for (const Participant& participant : match) {
    if (hosts.empty() || hosts[0] != context_.site_of(participant.from)) {
      hosts.push_back(context_.site_of(participant.from));
    }
  }
  const Kind kind = merged.signature().kind;
  const size_t parts = kind == Kind::kBroadcast ? hosts.size() : merged.variants[0].ranks;
  double largest_share = 1.0 / static_cast<double>(std::max<size_t>(parts, 1));
  if (kind == Kind::kAllReduce || kind == Kind::kRows) {
    plan.speeds = balancer_.speeds();
    const std::vector<double> shares = shares_of_sum(context_.topology, hosts, plan.speeds);
    largest_share = *std::max_element(shares.begin(), shares.end());
  }
  plan.chunk_bytes =
      pacer_.chunk_bytes(largest_share, kind == Kind::kAllReduce ? merged.signature().bytes() : 0);
  if (kind == Kind::kRows) {
    // Such a chunk holds the rows of all ranks, and each rank's piece of it should not be tiny.
    plan.chunk_bytes = static_cast<uint32_t>(std::min(plan.chunk_bytes * parts, kMaxPayload));
  } else if (Reducer::widens(match[0].header)) {
    plan.chunk_bytes = std::min<uint32_t>(plan.chunk_bytes, kMaxPayload / kMaxWidening);
  }
  return plan;
}

void Matcher::on_host_answer(const Header& header, const Buffer& payload) {
  const auto [request_id, outcome] = Answer::of(header);
  auto entry = forwarded_.extract(request_id);
  if (entry.empty()) throw Garbled();
  for (Participant& participant : entry.mapped()) {
    if (outcome != MatchOutcome::kWithdrawn || participant.is_withdrawing) {
      answer(on_host_, participant, outcome, payload);
    } else {
      // Another rank took the host's request back. This rank goes on waiting on the first level.
      PendingMatch& reopened = on_host_.pending[participant.request.key];
      reopened.push_back(std::move(participant));
    }
  }
}

bool Matcher::remove_participant(Level& level, const MatchKey& key, uint32_t from,
                                 uint64_t request_id) {
  const auto entry = level.pending.find(key);
  if (entry == level.pending.end()) return false;
  const auto participant = find_participant(entry->second, from, request_id);
  if (participant == entry->second.end()) return false;
  answer(level, *participant, MatchOutcome::kWithdrawn);
  entry->second.erase(participant);
  if (entry->second.empty()) level.pending.erase(entry);
  return true;
}

void Matcher::on_withdrawal(uint32_t from, const Header& header, Buffer payload) {
  const uint64_t request_id = RequestId::of(header).value;
  if (remove_participant(on_host_, Reader(payload).get<MatchKey>(), from, request_id)) return;
  // Once the host's request has been forwarded, only the home host can say whether it is too late.
  for (auto& [forwarded_id, match] : forwarded_) {
    const auto participant = find_participant(match, from, request_id);
    if (participant == match.end()) continue;
    participant->is_withdrawing = true;
    Header onward = header.as(Message::kHostWithdrawal);
    RequestId{forwarded_id}.write(onward);
    return context_.mesh.send(Route::of(header).destination, onward, std::move(payload));
  }
}

void Matcher::on_host_withdrawal(uint32_t from, const Header& header, Buffer payload) {
  remove_participant(at_home_, Reader(std::move(payload)).get<MatchKey>(), from,
                     RequestId::of(header).value);
}

void Matcher::note_join(Level& level, uint32_t from, uint64_t joins) {
  level.joins[from] = joins;
  if (joins > level.max_joins) level.senders_at_max_joins = 0;
  level.max_joins = std::max(level.max_joins, joins);
  if (joins == level.max_joins) ++level.senders_at_max_joins;
  for (auto entry = level.pending.begin(); entry != level.pending.end();) {
    finish_if_complete(level, entry++);
  }
}

void Matcher::on_joined(uint32_t from, const Header& header) {
  context_.expect_same_site(from);
  note_join(on_host_, from, JoinCount::of(header).value);
  const auto has_joined = [this](const auto& rank) { return rank.second > host_joins_; };
  if (std::count_if(on_host_.joins.begin(), on_host_.joins.end(), has_joined) <
      context_.site.size()) {
    return;
  }
  const Header onward = JoinCount{++host_joins_}.header(Message::kHostJoined);
  for (const uint32_t endpoint : context_.counterparts()) context_.mesh.send(endpoint, onward);
}

void Matcher::on_host_joined(uint32_t from, const Header& header) {
  context_.expect_worker_host(from);
  note_join(at_home_, from, JoinCount::of(header).value);
}

}  // namespace bps

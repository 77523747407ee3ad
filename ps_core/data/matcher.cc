#include "ps_core/data/matcher.h"

#include <algorithm>
#include <unordered_set>

#include "ps_core/thread.h"
#include "transports/wire.h"

namespace bps {
namespace {

constexpr int kPlanCounterBits = 40;

template <typename Meeting>
auto find_guest(Meeting& meeting, uint32_t from, uint64_t token) {
  return std::find_if(meeting.begin(), meeting.end(), [&](const auto& guest) {
    return guest.from == from && guest.header.id == token;
  });
}

// Offers that each fit in a message may not do so once they are merged, or quoted in a refusal.
template <typename T>
Buffer payload_of(const T& fields, Pool& pool, const Buffer& tail = {}) {
  const Writer writer(fields);
  if (writer.size() + tail.size() > kMaxPayload) throw Garbled();
  return writer.finish(pool, tail);
}

}  // namespace

void Matcher::on_offer(uint32_t from, const Header& header, Buffer payload) {
  post_.expect_neighbour(from);
  close_if_complete(on_host_, attend(on_host_, from, header, std::move(payload)));
}

void Matcher::on_host_offer(uint32_t from, const Header& header, Buffer payload) {
  post_.expect_host(from);
  close_if_complete(at_home_, attend(at_home_, from, header, std::move(payload)));
}

Matcher::Meetings::iterator Matcher::attend(Level& level, uint32_t from, const Header& header,
                                            Buffer payload) const {
  Reader reader(std::move(payload));
  auto offer = reader.get<Offer>();
  offer.check(post_.topology.ranks());
  const auto entry = level.open.try_emplace(offer.topic).first;
  Buffer data = offer.eager ? reader.rest() : Buffer();
  entry->second.push_back({from, header, std::move(offer), std::move(data)});
  return entry;
}

void Matcher::close_if_complete(Level& level, Meetings::iterator entry) {
  const auto offer = merged(level, entry->second);
  if (!offer) return;
  Meeting meeting = std::move(level.open.extract(entry).mapped());
  const Buffer result = offer->eager ? combine(level, meeting, *offer) : Buffer();
  if (&level == &at_home_) {
    answer(meeting, Message::kHostAnswer, *offer, result);
  } else if (Route::of(meeting[0].header).hosts == 1) {
    answer(meeting, Message::kAnswer, *offer, result);
  } else {
    forward(std::move(meeting), *offer, result);
  }
}

// Nothing, while somebody is missing.
std::optional<Offer> Matcher::merged(const Level& level, const Meeting& meeting) const {
  const Route route = Route::of(meeting[0].header);
  std::vector<int32_t> absent;
  if (meeting.size() < (&level == &on_host_ ? route.ranks_here : route.hosts) &&
      !find_absent(level, meeting, absent)) {
    return std::nullopt;
  }
  Offer offer = meeting[0].offer;
  for (size_t i = 1; i < meeting.size(); ++i) offer.merge(meeting[i].offer);
  offer.absent.insert(offer.absent.end(), absent.begin(), absent.end());
  return offer;
}

// True if all who are missing have called join().
bool Matcher::find_absent(const Level& level, const Meeting& meeting,
                          std::vector<int32_t>& absent) const {
  const Topic& topic = meeting[0].offer.topic;
  if (topic.group != Group::kWholeJob || level.most_joins <= topic.joins) return false;
  const bool ranks = &level == &on_host_;
  const uint32_t senders = ranks ? post_.site.size() : post_.topology.hosts();
  if (level.most_joins == topic.joins + 1 && meeting.size() + level.with_most_joins < senders) {
    return false;
  }
  std::unordered_set<uint32_t> here;
  for (const Guest& guest : meeting) here.insert(guest.from);
  const auto stripe =
      static_cast<uint32_t>(hash_of(topic.group, topic.name) % post_.topology.stripes());
  for (uint32_t i = 0; i < senders; ++i) {
    const Site& site = ranks ? post_.site : post_.topology.sites()[i];
    const uint32_t sender = ranks ? site.endpoint(i, post_.where.lane) : site.owner(stripe);
    if (here.count(sender) != 0) continue;
    const auto joins = level.joins.find(sender);
    if (joins == level.joins.end() || joins->second <= topic.joins) return false;
    const auto first = site.members.begin() + (ranks ? i : 0);
    absent.insert(absent.end(), first, ranks ? first + 1 : site.members.end());
  }
  return true;
}

Buffer Matcher::combine(const Level& level, const Meeting& meeting, const Offer& offer) {
  if (offer.signature().kind == Kind::kJoin) return meeting.back().data;  // The last one's rank.
  if (offer.signature().kind == Kind::kAllGather) {
    size_t size = 0;
    for (const Guest& guest : meeting) size += guest.data.size();
    if (size > kMaxPayload / 2) throw Garbled();
    Buffer all = post_.pool.take(size);
    std::byte* end = all.data();
    for (const Guest& guest : meeting) end = std::copy_n(guest.data.data(), guest.data.size(), end);
    return all;
  }
  const bool ranks = &level == &on_host_;
  Pieces pieces;
  pieces.reserve(meeting.size());
  for (const Guest& guest : meeting) {
    pieces.push_back({guest.from, guest.data, ranks ? 1 : Route::of(guest.header).ranks_here});
  }
  sort_by_sender(pieces);
  return ranks ? post_.reducer.on_host(meeting[0].header, pieces)
               : post_.reducer.across_hosts(meeting[0].header, pieces);
}

void Matcher::forward(Meeting meeting, const Offer& offer, const Buffer& partial) {
  Header header = meeting[0].header.as(Message::kHostOffer);
  header.id = next_token_++;
  Route route = Route::of(header);
  route.ranks_here = static_cast<uint32_t>(meeting.size());
  route.write(header);
  post_.mesh.send(route.meeting_point, header, payload_of(offer, post_.pool, partial));
  forwarded_.emplace(header.id, std::move(meeting));
}

void Matcher::answer(const Meeting& meeting, Message message, const Offer& offer,
                     const Buffer& result) {
  const auto tell_all = [&](Verdict verdict, const Buffer& payload) {
    for (const Guest& guest : meeting) tell(guest, message, verdict, payload);
  };
  const Kind kind = offer.signature().kind;
  if (const std::string objection = offer.objection(); !objection.empty()) {
    return tell_all(Verdict::kRefusal, payload_of(objection, post_.pool));
  }
  if (offer.eager) {
    return tell_all(Verdict::kResult, kind == Kind::kAllGather
                                          ? payload_of(offer.blocks, post_.pool, result)
                                          : result);
  }
  Plan plan = make_plan(meeting, offer);
  if (kind != Kind::kAllToAll) {
    plan.blocks = offer.blocks;
    return tell_all(Verdict::kPlan, payload_of(plan, post_.pool));
  }
  std::unordered_map<uint32_t, std::vector<Block>> by_host;
  for (const Block& block : offer.blocks) {
    if (static_cast<uint32_t>(block.to) >= post_.topology.ranks()) throw Garbled();
    by_host[post_.topology.site_of(static_cast<uint32_t>(block.to))].push_back(block);
  }
  for (const Guest& guest : meeting) {
    plan.blocks = by_host[post_.site_of(guest.from)];
    tell(guest, message, Verdict::kPlan, payload_of(plan, post_.pool));
  }
}

Plan Matcher::make_plan(const Meeting& meeting, const Offer& offer) {
  Plan plan;
  plan.id = uint64_t{post_.self} << kPlanCounterBits | plans_++;
  plan.priority = offer.priority;
  plan.sequence = offer.sequence;
  plan.absent = offer.absent;
  plan.epoch = post_.spares.epoch();
  std::vector<uint32_t> hosts;
  for (const Guest& guest : meeting) {
    if (hosts.empty() || hosts[0] != post_.site_of(guest.from)) {
      hosts.push_back(post_.site_of(guest.from));
    }
  }
  const Kind kind = offer.signature().kind;
  const size_t parts = kind == Kind::kBroadcast ? hosts.size() : offer.opinions[0].ranks;
  double largest_share = 1.0 / static_cast<double>(std::max<size_t>(parts, 1));
  if (kind == Kind::kAllReduce || kind == Kind::kRows) {
    plan.speeds = balancer_.speeds(now());
    const std::vector<double> shares = shares_of_sum(post_.topology, hosts, plan.speeds);
    largest_share = *std::max_element(shares.begin(), shares.end());
  }
  plan.chunk_bytes = pacer_.chunk_bytes(largest_share);
  if (kind == Kind::kRows) {
    // A chunk has all ranks' rows, and each rank's part should not be tiny.
    plan.chunk_bytes = static_cast<uint32_t>(std::min(plan.chunk_bytes * parts, kMaxPayload));
  } else if (Reducer::widens(meeting[0].header)) {
    plan.chunk_bytes = std::min<uint32_t>(plan.chunk_bytes, kMaxPayload / kMaxWidening);
  }
  return plan;
}

void Matcher::tell(const Guest& guest, Message message, Verdict verdict, Buffer payload) {
  Header header{message};
  header.id = guest.header.id;
  header.detail = static_cast<uint8_t>(verdict);
  post_.mesh.send(guest.from, header, std::move(payload));
}

void Matcher::on_host_answer(const Header& header, const Buffer& payload) {
  auto entry = forwarded_.extract(header.id);
  if (entry.empty()) throw Garbled();
  const auto verdict = static_cast<Verdict>(header.detail);
  for (Guest& guest : entry.mapped()) {
    if (verdict != Verdict::kWithdrawn || guest.leaving) {
      tell(guest, Message::kAnswer, verdict, payload);
    } else {
      Meeting& reopened = on_host_.open[guest.offer.topic];
      reopened.push_back(std::move(guest));
    }
  }
}

bool Matcher::leave(Level& level, const Topic& topic, uint32_t from, uint64_t token,
                    Message answer) {
  const auto entry = level.open.find(topic);
  if (entry == level.open.end()) return false;
  const auto guest = find_guest(entry->second, from, token);
  if (guest == entry->second.end()) return false;
  tell(*guest, answer, Verdict::kWithdrawn);
  entry->second.erase(guest);
  if (entry->second.empty()) level.open.erase(entry);
  return true;
}

// Once the host's offer has gone to the home, only the home can say whether it is too late.
void Matcher::on_withdrawal(uint32_t from, const Header& header, Buffer payload) {
  if (leave(on_host_, Reader(payload).get<Topic>(), from, header.id, Message::kAnswer)) return;
  for (auto& [token, meeting] : forwarded_) {
    const auto guest = find_guest(meeting, from, header.id);
    if (guest == meeting.end()) continue;
    guest->leaving = true;
    Header onward = header.as(Message::kHostWithdrawal);
    onward.id = token;
    return post_.mesh.send(Route::of(header).meeting_point, onward, std::move(payload));
  }
}

void Matcher::on_host_withdrawal(uint32_t from, const Header& header, Buffer payload) {
  leave(at_home_, Reader(std::move(payload)).get<Topic>(), from, header.id, Message::kHostAnswer);
}

void Matcher::note_join(Level& level, uint32_t from, uint64_t joins) {
  level.joins[from] = joins;
  if (joins > level.most_joins) level.with_most_joins = 0;
  level.most_joins = std::max(level.most_joins, joins);
  if (joins == level.most_joins) ++level.with_most_joins;
  for (auto entry = level.open.begin(); entry != level.open.end();) {
    close_if_complete(level, entry++);
  }
}

void Matcher::on_joined(uint32_t from, const Header& header) {
  post_.expect_neighbour(from);
  note_join(on_host_, from, header.id);
  const auto has_joined = [this](const auto& rank) { return rank.second > joins_of_host_; };
  if (std::count_if(on_host_.joins.begin(), on_host_.joins.end(), has_joined) < post_.site.size()) {
    return;
  }
  Header onward{Message::kHostJoined};
  onward.id = ++joins_of_host_;
  for (const uint32_t endpoint : post_.counterparts()) post_.mesh.send(endpoint, onward);
}

void Matcher::on_host_joined(uint32_t from, const Header& header) {
  post_.expect_host(from);
  note_join(at_home_, from, header.id);
}

}  // namespace bps

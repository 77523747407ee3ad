#include "ps_core/control/scheduler/holder_list.h"

#include <algorithm>

namespace bps {

HolderNews HolderList::news_of(const Member& member, HolderNews::State state,
                               std::vector<EndpointAddress> addresses) const {
  return {state,
          member.is_server,
          member.process,
          member.name(),
          member.host(shared_memory_),
          std::move(addresses)};
}

void HolderList::ask(const std::shared_ptr<Peer>& peer, uint64_t generation) {
  if (peer->is_gone() || !entries_.try_emplace(peer.get(), Entry{peer}).second) return;
  peer->send(Control::kHold, generation);
}

void HolderList::take_over(const Takeover& takeover, const Arrivals& arrivals, bool in_generation) {
  std::map<std::string, std::shared_ptr<Peer>> here;
  for (const auto& [peer, backlog, has_answered] : arrivals) {
    if (peer->is_gone()) continue;
    here[peer->member.process] = peer;
    is_wanted_ |= peer->standing.has_held;
    ranks_hold_ |= peer->standing.has_held && !peer->member.is_server;
  }
  if (!in_generation) return;
  generation_ = takeover.roster().job;
  is_first_list_sent_ = takeover.has_first_list_of_holders();
  for (const auto& [process, news] : takeover.holders()) {
    if (news.state == HolderNews::kLost) continue;
    is_wanted_ = true;
    std::shared_ptr<Peer>& peer = here[process];
    if (peer == nullptr) {
      peer = std::make_shared<Peer>(Registration(), takeover.channel(), nullptr, 0);
      peer->state = Peer::State::kGone;
    }
    entries_[peer.get()] = {peer, news, true};
  }
}

// A server that stands by may answer the question of an earlier generation.
void HolderList::on_answer(const Peer& peer, Reader& reader) {
  const auto generation = reader.get<uint64_t>();
  const bool is_leaving = reader.get<bool>();
  if (reader.left() > kMaxPayload / 2) throw Garbled();
  auto addresses = reader.get<std::vector<EndpointAddress>>();
  if (addresses.empty() || addresses.size() > kMaxIoThreads) throw Garbled();
  const auto entry = entries_.find(&peer);
  if (entry == entries_.end() || generation != generation_) return;
  const auto state = is_leaving ? HolderNews::kLeaving : HolderNews::kServing;
  if (entry->second.is_told && entry->second.news.state == state) return;
  entry->second.news = news_of(peer.member, state, std::move(addresses));
  entry->second.is_told = false;
}

void HolderList::update(const Generation& generation, const Peers& waiting) {
  if (!is_wanted_ || !generation.is_running()) return;
  generation_ = generation.id();
  const Peers& roster = generation.roster();
  ranks_hold_ |= !roster.back()->member.is_server;
  for (const auto& peer : roster) {
    if (ranks_hold_ || peer->member.is_server) ask(peer, generation_);
  }
  for (const auto& peer : waiting) {
    if (peer->member.is_server) ask(peer, generation_);
  }

  bool have_all_answered = true;
  for (auto at = entries_.begin(); at != entries_.end();) {
    Entry& entry = at->second;
    const bool is_gone = entry.peer->is_gone();
    if (is_gone) entry.news.state = HolderNews::kLost;
    if (entry.news.addresses.empty()) {
      have_all_answered &= is_gone;
    } else if (!std::exchange(entry.is_told, true) || is_gone) {
      generation.tell_ranks(Control::kHolderNews, entry.news);
    }
    at = is_gone ? entries_.erase(at) : std::next(at);
  }
  if (have_all_answered && !std::exchange(is_first_list_sent_, true)) {
    // These were never asked, but the ranks must be able to say why a table has nowhere to go.
    for (const auto& peer : roster) {
      const Member& member = peer->member;
      const bool is_back = find(member.process) != nullptr;
      if (!member.is_server || !peer->is_gone() || is_back) continue;
      generation.tell_ranks(Control::kHolderNews, news_of(member, HolderNews::kLost, {}));
    }
    generation.tell_ranks(Control::kHolderNews);
  }
}

void HolderList::end_generation() {
  entries_.clear();
  is_first_list_sent_ = false;
}

std::shared_ptr<Peer> HolderList::find(const std::string& process) const {
  const auto entry = std::find_if(entries_.begin(), entries_.end(), [&](const auto& one) {
    return one.second.peer->member.process == process;
  });
  return entry == entries_.end() ? nullptr : entry->second.peer;
}

}  // namespace bps

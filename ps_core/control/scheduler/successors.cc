#include "ps_core/control/scheduler/successors.h"

#include <map>

namespace bps {
namespace {

constexpr size_t kMaxSuccessors = 16;
constexpr size_t kMaxStandbys = 1024;  // So many fit into one message.

std::vector<Standby> standbys_among(const Peers& waiting) {
  std::vector<Standby> standbys;
  for (const auto& peer : waiting) {
    if (peer->member.is_server && !peer->is_gone() && standbys.size() < kMaxStandbys) {
      standbys.push_back({peer->member.process, peer->member.deputy});
    }
  }
  return standbys;
}

}  // namespace

// A machine's ranks are lost together, so each machine's first rank comes before any second one.
// Rank 0's machine comes last, since it often has the first scheduler too.
Peers Successors::among(const Peers& roster) {
  std::multimap<std::pair<size_t, bool>, std::shared_ptr<Peer>> in_order;
  std::map<std::string, size_t> seen;
  for (const auto& peer : roster) {
    const Member& member = peer->member;
    if (member.is_server || member.deputy.empty()) continue;
    in_order.emplace(std::pair(seen[member.machine]++, member.machine == roster[0]->member.machine),
                     peer);
  }
  Peers chosen;
  for (const auto& [place, peer] : in_order) {
    if (chosen.size() < kMaxSuccessors) chosen.push_back(peer);
  }
  return chosen;
}

void Successors::choose(const Peers& roster, const Peers& waiting) {
  chosen_ = among(roster);
  for (const Peers* peers : {&roster, &waiting}) {
    for (const auto& peer : *peers) tell(*peer);
  }
  standbys_as_sent_.reset();
  update_standbys(waiting);
}

void Successors::tell(const Peer& peer) const {
  if (chosen_.empty()) return;
  std::vector<std::string> deputies;
  deputies.reserve(chosen_.size());
  for (const auto& rank : chosen_) deputies.push_back(rank->member.deputy);
  peer.send(Control::kSuccessors, deputies);
}

void Successors::tell_standbys(const Peers& roster, const Peers& waiting) {
  const std::vector<Standby> standbys = standbys_among(waiting);
  for (const auto& peer : roster) {
    if (!peer->member.is_server) peer->send(Control::kStandbys, standbys);
  }
}

void Successors::update_standbys(const Peers& waiting) {
  const std::vector<Standby> standbys = standbys_among(waiting);
  const Writer fields(standbys);
  if (std::exchange(standbys_as_sent_, fields.bytes()) == fields.bytes()) return;
  for (const auto& rank : chosen_) rank->send(Control::kStandbys, standbys);
}

}  // namespace bps

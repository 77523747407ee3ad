#include "ps_core/control/scheduler/roster_builder.h"

#include <algorithm>
#include <unordered_map>

#include "ps_core/control/scheduler/admission.h"
#include "ps_core/text.h"

namespace bps {
namespace {

using std::to_string;

template <typename Predicate>
Peers peers_where(const Peers& peers, Predicate predicate) {
  Peers found;
  std::copy_if(peers.begin(), peers.end(), std::back_inserter(found),
               [&](const auto& peer) { return predicate(*peer); });
  return found;
}

void add_names(std::vector<std::string>& names, const Peers& peers) {
  for (const auto& peer : peers) {
    if (!peer->is_gone()) names.push_back(peer->member.name());
  }
}

// Live servers come first. Lost ones fill the rest of the roster, so that replacements can take
// their indices later.
Peers choose_servers(const JobConfig& config, const Peers& waiting) {
  Peers servers = peers_where(waiting, [](const Peer& peer) { return peer.member.is_server; });
  std::stable_partition(servers.begin(), servers.end(),
                        [](const auto& server) { return !server->is_gone(); });
  servers.resize(std::min<size_t>(servers.size(), config.servers));
  std::stable_sort(servers.begin(), servers.end(),
                   [](const auto& a, const auto& b) { return by_location(a->member, b->member); });
  return servers;
}

RosterAttempt complete(Peers ranks, const Peers& servers) {
  std::sort(ranks.begin(), ranks.end(),
            [](const auto& a, const auto& b) { return a->member.rank < b->member.rank; });
  for (size_t i = 0; i < servers.size(); ++i) {
    servers[i]->member.rank = static_cast<int32_t>(i);
    servers[i]->member.server_version = 0;
    ranks.push_back(servers[i]);
  }
  return {std::move(ranks), ""};
}

RosterAttempt incomplete(const std::vector<std::string>& absent,
                         const std::vector<std::string>& here) {
  return {
      {},
      "Missing: " + listed(absent) + ". Here: " + (here.empty() ? "nobody" : listed(here)) + "."};
}

}  // namespace

RosterAttempt build_roster_by_config(const JobConfig& config, const Peers& waiting,
                                     const Peers& away, bool is_first) {
  Admission admission(config.workers);
  const bool others_may_wait = !is_first || config.min_ranks != 0;
  Peers workers = peers_where(waiting, [](const Peer& peer) { return !peer.member.is_server; });
  std::stable_partition(workers.begin(), workers.end(),
                        [](const auto& peer) { return peer->resumes; });
  Peers ranks;
  for (const auto& peer : workers) {
    const bool is_wanted = peer->job.workers == config.workers && admission.has_room(peer->member);
    if (others_may_wait && !peer->resumes && !is_wanted) continue;
    peer->check_counts(config);
    admission.admit(peer->member);
    ranks.push_back(peer);
  }
  const Peers servers = choose_servers(config, waiting);
  for (size_t i = 0; is_first && i < servers.size(); ++i) servers[i]->check_counts(config);
  std::vector<std::string> absent = admission.absent();
  add_names(absent, peers_where(away, [](const Peer& peer) { return peer.member.is_server; }));
  if (servers.size() < config.servers) {
    absent.push_back(to_string(config.servers - servers.size()) + " of " +
                     to_string(config.servers) + " servers (DMLC_NUM_SERVER)");
  }
  if (absent.empty()) {
    admission.assign_ranks();
    return complete(std::move(ranks), servers);
  }
  std::vector<std::string> here = admission.here();
  add_names(here, servers);
  return incomplete(absent, here);
}

Peers ranks_of_complete_new_workers(const Peers& waiting) {
  const Peers ranks = peers_where(
      waiting, [](const Peer& peer) { return !peer.member.is_server && peer.is_newcomer(); });
  std::unordered_map<std::string, uint32_t> counts;
  for (const auto& peer : ranks) ++counts[peer->member.launch];
  Peers result = peers_where(ranks, [&](const Peer& peer) {
    return counts[peer.member.launch] >= peer.member.local_size;
  });
  std::stable_sort(result.begin(), result.end(), [](const auto& a, const auto& b) {
    return std::tie(a->member.launch, a->member.local_rank) <
           std::tie(b->member.launch, b->member.local_rank);
  });
  return result;
}

RosterAttempt build_roster_from_survivors(const JobConfig& config, const Peers& waiting,
                                          const Peers& away) {
  Peers ranks = peers_where(
      waiting, [](const Peer& peer) { return !peer.member.is_server && !peer.is_newcomer(); });
  std::sort(ranks.begin(), ranks.end(),
            [](const auto& a, const auto& b) { return a->former_rank < b->former_rank; });
  const bool has_survivor = !ranks.empty();
  for (const auto& newcomer : ranks_of_complete_new_workers(waiting)) ranks.push_back(newcomer);
  std::vector<std::string> absent;
  add_names(absent, away);
  if (absent.empty() && (ranks.size() < config.min_ranks || !has_survivor)) {
    absent.push_back("new workers, since " + to_string(ranks.size()) +
                     " ranks are fewer than BYTEPS_MIN_RANKS=" + to_string(config.min_ranks));
  }
  if (!absent.empty()) {
    std::vector<std::string> here;
    add_names(here, waiting);
    return incomplete(absent, here);
  }
  std::unordered_map<std::string, size_t> workers;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    Member& member = ranks[rank]->member;
    member.rank = static_cast<int32_t>(rank);
    member.is_latecomer |= ranks[rank]->is_newcomer();
    member.worker_id =
        static_cast<int32_t>(workers.try_emplace(member.launch, workers.size()).first->second);
  }
  return complete(std::move(ranks), choose_servers(config, waiting));
}

}  // namespace bps

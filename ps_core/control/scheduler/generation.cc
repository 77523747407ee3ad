#include "ps_core/control/scheduler/generation.h"

#include <algorithm>
#include <climits>

#include "ps_core/control/briefing.h"
#include "ps_core/control/scheduler/successors.h"
#include "ps_core/thread.h"
#include "transports/system.h"

namespace bps {
namespace {

size_t count_ranks(const Peers& roster) {
  return static_cast<size_t>(std::count_if(
      roster.begin(), roster.end(), [](const auto& peer) { return !peer->member.is_server; }));
}

std::string describe(const Member& reporter, const Member& unreachable, const BrokenLink& link) {
  if (link.has_worked) {
    return "The link between " + reporter.name() + " and " + unreachable.name() +
           " has broken, though both are alive: " + link.reason +
           ". Check the network between their hosts.";
  }
  // Only the end that dials is sure to know the other's address.
  const std::string& at = link.address.empty() ? unreachable.addresses[0].network : link.address;
  return unreachable.name() + " cannot be reached at " + at + " from " + reporter.name() + ": " +
         link.reason +
         ". Check its DMLC_NODE_HOST or DMLC_INTERFACE, and the routes and firewalls of both.";
}

}  // namespace

Generation::Generation(Peers roster, uint32_t number)
    : roster_(std::move(roster)),
      number_(number),
      job_(random_id()),
      ranks_(count_ranks(roster_)),
      unready_(roster_.size()) {
  for (const auto& peer : roster_) {
    peer->is_ready = false;
    if (!peer->is_gone()) peer->state = Peer::State::kInRoster;
  }
  brief(roster_);
  for (const auto& peer : roster_) {
    if (peer->is_gone()) on_server_lost(*peer);
  }
}

Generation::Generation(Peers roster, const Takeover& takeover)
    : roster_(std::move(roster)),
      number_(takeover.roster().generation),
      job_(takeover.roster().job),
      ranks_(count_ranks(roster_)) {
  const auto is_here = [this](const auto& peer) {
    return peer->link != nullptr && peer->standing.roster == job_ &&
           peer->standing.stage != Standing::kAway;
  };
  is_running_ = std::any_of(roster_.begin(), roster_.end(), [&](const auto& peer) {
    return is_here(peer) && peer->standing.stage == Standing::kRunning;
  });
  const std::vector<News>& news = takeover.record().news;
  for (size_t index = 0; index < roster_.size(); ++index) {
    Peer& peer = *roster_[index];
    server_version_ = std::max(server_version_, peer.member.server_version);
    peer.is_ready = is_running_ && takeover.seats()[index].is_linked;
    if (!is_running_ && !peer.is_gone()) ++unready_;
    if (!is_here(roster_[index])) continue;
    if (peer.is_ready) peer.send(Control::kStart);
    for (size_t next = peer.standing.news; index < ranks_ && next < news.size(); ++next) {
      const std::string& fields = news[next].fields_as_sent;
      Channel::send_payload(*peer.link, news[next].type,
                            peer.channel.pool.copy(fields.data(), fields.size()));
    }
  }
}

// A keeper stays one, since some member may still have it in an old list of successors.
void Generation::brief(const Peers& receivers) const {
  const Peers successors = Successors::among(roster_);
  const auto is_keeper = [&](const std::shared_ptr<Peer>& peer) {
    return peer->standing.is_keeper || std::count(successors.begin(), successors.end(), peer) != 0;
  };
  Roster roster{job_, {}, number_};
  std::vector<std::string> keepers;
  for (const auto& peer : roster_) {
    roster.members.push_back(peer->member);
    if (is_keeper(peer)) keepers.push_back(peer->member.deputy);
  }
  const Peer& first = *receivers[0];
  Briefer briefer(std::move(roster), first.job.shared_memory, std::move(keepers),
                  first.channel.pool);
  for (const auto& peer : receivers) {
    if (!peer->is_gone()) briefer.send(*peer->link, roster_index_of(*peer), is_keeper(peer));
  }
}

std::optional<Generation::Loss> Generation::on_message(Peer& peer, Control type, Reader& reader) {
  switch (type) {
    case Control::kReady:
      on_ready(peer);
      break;
    case Control::kStalled:
      stalls_.on_stalled(peer, reader.get<Stall>());
      break;
    case Control::kReply:
      stalls_.on_reply(peer, reader.get<OperationStatus>());
      break;
    case Control::kFinished:
      on_done(peer, peer.has_finished);
      break;
    case Control::kSuspended:
      on_done(peer, peer.has_suspended);
      break;
    case Control::kBrokenLink:
      on_broken_link(peer, reader.get<BrokenLink>());
      break;
    case Control::kRecord:
      on_record(peer, reader.get<std::string>());
      break;
    case Control::kProbe:
      return on_probe_answer(reader.get<uint64_t>());
    default:
      throw Garbled();
  }
  return std::nullopt;
}

void Generation::on_ready(Peer& peer) {
  if (std::exchange(peer.is_ready, true)) return;  // A successor hears it again.
  if (!is_running_) return start_if_ready();
  // This is a replacement server. Being ready, it has a link to each I/O thread of each rank, so
  // all of those know of it.
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kLinked, roster_index_of(peer), peer.member});
  peer.send(Control::kStart);
  if (!recording_ranks_.empty()) peer.send(Control::kRecord, folder_);
  warn_user(peer.member.name() + " has entered the job, in place of the one that was lost.");
}

void Generation::start_if_ready() {
  if (--unready_ != 0) return;
  is_running_ = true;
  for (const auto& peer : roster_) peer->send(Control::kStart);
}

void Generation::on_done(Peer& peer, bool& finished_or_suspended) {
  if (peer.member.is_server) throw Garbled();
  finished_or_suspended = true;
  if (peer.done_at) return;
  peer.done_at = now();
  if (++done_ == 1) tell_ranks(Control::kPeerFinished);
}

void Generation::on_record(const Peer& rank, const std::string& folder) {
  if (rank.member.is_server || !is_running_ || folder.size() > PATH_MAX) throw Garbled();
  const bool was_off = recording_ranks_.empty();
  if (folder.empty()) {
    recording_ranks_.erase(rank.member.rank);
  } else {
    recording_ranks_.insert(rank.member.rank);
  }
  if (recording_ranks_.empty() == was_off) return;
  folder_ = folder;
  for (size_t roster_index = ranks_; roster_index < roster_.size(); ++roster_index) {
    if (roster_[roster_index]->is_ready) roster_[roster_index]->send(Control::kRecord, folder_);
  }
}

void Generation::on_server_lost(Peer& server) {
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kLost, roster_index_of(server), server.member});
  if (!server.loss_message.empty()) {
    warn_user(std::exchange(server.loss_message, "") + " The others take over the server's share.");
  }
  for (auto entry = link_probes_.begin(); entry != link_probes_.end();) {
    const bool is_obsolete =
        entry->second.reporter->is_gone() || entry->second.unreachable->is_gone();
    entry = is_obsolete ? link_probes_.erase(entry) : std::next(entry);
  }
  if (!is_running_ && !server.is_ready) start_if_ready();
}

// The stripes are fixed for the generation, so a replacement needs as many I/O threads as the lost
// server had. It replaces the largest server that it can.
bool Generation::replace_lost_server(const std::shared_ptr<Peer>& server) {
  std::shared_ptr<Peer>* best = nullptr;
  size_t fewest_threads = 0;
  for (size_t roster_index = ranks_; roster_index < roster_.size(); ++roster_index) {
    if (!roster_[roster_index]->is_gone()) continue;
    const size_t threads = roster_[roster_index]->member.addresses.size();
    fewest_threads = fewest_threads == 0 ? threads : std::min(fewest_threads, threads);
    if (threads > server->member.addresses.size()) continue;
    if (best == nullptr || threads > (*best)->member.addresses.size())
      best = &roster_[roster_index];
  }
  if (fewest_threads == 0 || server_version_ == std::numeric_limits<uint16_t>::max()) return false;
  if (best == nullptr) {
    throw Failure(Cause::kConfig,
                  "This server has fewer I/O threads than the one that it would replace. Set "
                  "BYTEPS_SERVER_ENGINE_THREAD=" +
                      std::to_string(fewest_threads) + ".");
  }
  Member& member = server->member;
  member.rank = (*best)->member.rank;
  member.addresses.resize((*best)->member.addresses.size());
  member.server_version = ++server_version_;
  server->state = Peer::State::kInRoster;
  *best = server;
  brief({server});
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kReplaced, roster_index_of(*server), member});
  return true;
}

void Generation::warn_user(const std::string& text) const {
  roster_[0]->send(Control::kWarning, text);
}

void Generation::announce_newcomers() {
  if (!std::exchange(has_newcomers_, true)) tell_ranks(Control::kNewcomers);
}

void Generation::on_broken_link(Peer& reporter, BrokenLink link) {
  if (link.roster_index >= roster_.size() ||
      link.address.size() + link.reason.size() > 2 * kMaxTextBytes) {
    throw Garbled();
  }
  const std::shared_ptr<Peer>& unreachable = roster_[link.roster_index];
  if (unreachable->is_gone() || unreachable->member.server_version != link.server_version) return;
  ++unreachable->broken_links;
  ++reporter.broken_links;
  unreachable->send(Control::kProbe, next_probe_);
  reporter.send(Control::kProbe, next_probe_);
  link_probes_.emplace(next_probe_++,
                       LinkProbe{roster_[roster_index_of(reporter)], unreachable, std::move(link)});
}

// Of two live members that cannot reach each other, the one with the larger value is dropped. That
// is a rank that an elastic job has only just taken in, else a server, else the rank that has had
// more broken links, else the one with the higher roster index.
std::tuple<bool, bool, uint32_t, uint32_t> Generation::drop_priority(const Peer& peer) const {
  const bool is_untried = !is_running_ && peer.member.is_latecomer && peer.is_newcomer();
  return {is_untried, peer.member.is_server, peer.broken_links, roster_index_of(peer)};
}

std::optional<Generation::Loss> Generation::on_probe_answer(uint64_t number) {
  const auto entry = link_probes_.find(number);
  if (entry == link_probes_.end() || ++entry->second.answers < 2) return std::nullopt;
  const LinkProbe probe = std::move(link_probes_.extract(entry).mapped());
  const Peer& reporter = *probe.reporter;
  const Peer& unreachable = *probe.unreachable;
  return Loss{
      drop_priority(reporter) > drop_priority(unreachable) ? probe.reporter : probe.unreachable,
      describe(reporter.member, unreachable.member, probe.link)};
}

}  // namespace bps

#include "ps_core/control/generation.h"

#include <algorithm>
#include <climits>

#include "transports/system.h"

namespace bps {
namespace {

size_t count_ranks(const Peers& roster) {
  return static_cast<size_t>(std::count_if(
      roster.begin(), roster.end(), [](const auto& peer) { return !peer->member.is_server; }));
}

std::string describe(const Member& reporter, const Member& accused, const BrokenLink& link) {
  if (link.has_worked) {
    return "The link between " + reporter.name() + " and " + accused.name() +
           " has broken, though both are alive: " + link.reason +
           ". Check the network between their hosts.";
  }
  return accused.name() + " cannot be reached at " + link.address + " from " + reporter.name() +
         ": " + link.reason +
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
    if (!peer->is_gone()) peer->state = Peer::State::kSeated;
  }
  send_roster(roster_);
  for (const auto& peer : roster_) {
    if (peer->is_gone()) vacate(*peer);
  }
}

uint32_t Generation::seat_of(const Peer& peer) const {
  return static_cast<uint32_t>(peer.member.is_server ? ranks_ : 0) +
         static_cast<uint32_t>(peer.member.rank);
}

void Generation::send_roster(const Peers& receivers) const {
  for (size_t next = 0; next < roster_.size();) {
    Writer piece;
    while (next < roster_.size() && piece.size() < kMaxPayload / 2) {
      piece.put(roster_[next++]->member);
    }
    const Buffer payload = piece.finish(roster_[0]->channel.pool);
    for (const auto& peer : receivers) {
      if (!peer->is_gone()) Channel::send_payload(*peer->link, Control::kMembers, payload);
    }
  }
  for (const auto& peer : receivers) peer->send(Control::kRosterEnd, job_, number_, seat_of(*peer));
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
      stalls_.on_reply(peer, reader.get<Testimony>());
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
  if (std::exchange(peer.is_ready, true)) throw Garbled();
  if (!is_running_) return start_if_ready();
  // Each lane of each rank has a link to it, and so has heard of it.
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kLinked, seat_of(peer), peer.member});
  peer.send(Control::kStart);
  if (!recording_.empty()) peer.send(Control::kRecord, folder_);
  warn(peer.member.name() + " has joined, in place of the one that was lost.");
}

void Generation::start_if_ready() {
  if (--unready_ != 0) return;
  is_running_ = true;
  for (const auto& peer : roster_) peer->send(Control::kStart);
}

void Generation::on_done(Peer& peer, bool& how) {
  if (peer.member.is_server) throw Garbled();
  const bool was_done = peer.has_finished || peer.has_suspended;
  how = true;
  if (!was_done && ++done_ == 1) tell_ranks(Control::kPeerFinished);
}

void Generation::on_record(const Peer& rank, const std::string& folder) {
  if (rank.member.is_server || !is_running_ || folder.size() > PATH_MAX) throw Garbled();
  const bool was_off = recording_.empty();
  if (folder.empty()) {
    recording_.erase(rank.member.rank);
  } else {
    recording_.insert(rank.member.rank);
  }
  if (recording_.empty() == was_off) return;
  folder_ = folder;
  for (size_t seat = ranks_; seat < roster_.size(); ++seat) {
    if (roster_[seat]->is_ready) roster_[seat]->send(Control::kRecord, folder_);
  }
}

void Generation::vacate(Peer& server) {
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kLost, seat_of(server), server.member});
  if (!server.fate.empty()) {
    warn(std::exchange(server.fate, "") + " The others take over the server's share.");
  }
  for (auto entry = disputes_.begin(); entry != disputes_.end();) {
    const bool is_moot = entry->second.reporter->is_gone() || entry->second.accused->is_gone();
    entry = is_moot ? disputes_.erase(entry) : std::next(entry);
  }
  if (!is_running_ && !server.is_ready) start_if_ready();
}

// The stripes are fixed, so a replacement needs a lane for each one that the lost server had.
bool Generation::seat(const std::shared_ptr<Peer>& server) {
  std::shared_ptr<Peer>* best = nullptr;
  size_t fewest = 0;
  for (size_t seat = ranks_; seat < roster_.size(); ++seat) {
    if (!roster_[seat]->is_gone()) continue;
    const size_t lanes = roster_[seat]->member.lanes.size();
    fewest = fewest == 0 ? lanes : std::min(fewest, lanes);
    if (lanes > server->member.lanes.size()) continue;
    if (best == nullptr || lanes > (*best)->member.lanes.size()) best = &roster_[seat];
  }
  if (fewest == 0 || epoch_ == std::numeric_limits<uint16_t>::max()) return false;
  if (best == nullptr) {
    throw Failure(Cause::kConfig,
                  "This server has fewer I/O threads than the one that it would replace. Set "
                  "BYTEPS_SERVER_ENGINE_THREAD=" +
                      std::to_string(fewest) + ".");
  }
  Member& member = server->member;
  member.rank = (*best)->member.rank;
  member.lanes.resize((*best)->member.lanes.size());
  member.epoch = ++epoch_;
  server->state = Peer::State::kSeated;
  *best = server;
  send_roster({server});
  tell_ranks(Control::kServerChange,
             ServerChange{ServerChange::kReplaced, seat_of(*server), member});
  return true;
}

void Generation::warn(const std::string& text) const { roster_[0]->send(Control::kNotice, text); }

void Generation::announce_newcomers() {
  if (!std::exchange(has_newcomers_, true)) tell_ranks(Control::kNewcomers);
}

void Generation::on_broken_link(Peer& reporter, BrokenLink link) {
  if (link.seat >= roster_.size() || link.address.size() + link.reason.size() > 2 * kMaxTextBytes) {
    throw Garbled();
  }
  const std::shared_ptr<Peer>& accused = roster_[link.seat];
  if (accused->is_gone() || accused->member.epoch != link.epoch) return;
  ++accused->broken_links;
  ++reporter.broken_links;
  accused->send(Control::kProbe, next_dispute_);
  reporter.send(Control::kProbe, next_dispute_);
  disputes_.emplace(next_dispute_++, Dispute{roster_[seat_of(reporter)], accused, std::move(link)});
}

// Who gives way: a rank that an elastic job has just taken in, else a server, else the rank that
// has had more trouble with others, else the younger.
std::tuple<bool, bool, uint32_t, uint32_t> Generation::blame(const Peer& peer) const {
  const bool is_untried = !is_running_ && peer.member.is_latecomer && peer.is_newcomer();
  return {is_untried, peer.member.is_server, peer.broken_links, seat_of(peer)};
}

std::optional<Generation::Loss> Generation::on_probe_answer(uint64_t number) {
  const auto entry = disputes_.find(number);
  if (entry == disputes_.end() || ++entry->second.answers < 2) return std::nullopt;
  const Dispute dispute = std::move(disputes_.extract(entry).mapped());
  const Peer& reporter = *dispute.reporter;
  const Peer& accused = *dispute.accused;
  return Loss{blame(reporter) > blame(accused) ? dispute.reporter : dispute.accused,
              describe(reporter.member, accused.member, dispute.link)};
}

}  // namespace bps

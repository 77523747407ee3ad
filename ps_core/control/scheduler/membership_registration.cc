// How a Membership takes a registration: it refuses the process, or has it wait for a generation.
#include <algorithm>

#include "ps_core/control/scheduler/membership.h"
#include "ps_core/thread.h"
#include "transports/erase_where.h"

namespace bps {

// Handles a message from a link that has not registered. A faulty registration fails the job only
// before the first generation. Later, only its sender is refused.
void Membership::on_unregistered(Link& link, Control type, Reader& reader) {
  if (type == Control::kRollCall) return channel_.send(link, Control::kRedirect, address_);
  if (type == Control::kStatus) return status_server_.on_question(link, reader);
  // Others come from a member that has been refused, and has yet to read that.
  if (type != Control::kRegister && type != Control::kAbort) return;
  try {
    if (type == Control::kAbort) {  // A launcher's ranks died before they registered.
      roles_not_seen_ -= 1;
      throw read_failure(reader);
    }
    if (reader.get<uint32_t>() != kProtocolVersion) throw other_version();
    const auto peer = Peer::read(reader, channel_, link, now());
    if (!ended_at_ || peer->standing.lost_scheduler) refuse_if_dropped(*peer);
    if (peer->is_gone()) return;
    const bool is_known = !lines_.try_emplace(peer->member.process).second;
    if (ended_at_ && is_known && !peer->member.is_server && !is_away(peer->member)) {
      return link.close();  // The rank wants the next job at this address, and will keep trying.
    }
    roles_not_seen_ -= 1.0 / std::max(peer->member.local_size, 1U);
    if (ended_at_ && peer->member.is_server) return peer->dismiss(failure_);
    if (ended_at_) throw failure_.value_or(Failure(Cause::kPeerLost, "The job has ended."));
    peer->check(config_);
    add_to_waiting(peer);
  } catch (const Failure& failure) {
    if (is_before_first_generation()) end(failure);
    channel_.send(link, failure_.value_or(failure));
  }
}

// A process that has been in the job can enter it again only while its last line is known here.
// Throws the Failure for it, or dismisses a line that its process no longer needs.
void Membership::refuse_if_dropped(Peer& peer) const {
  const Standing& standing = peer.standing;
  const Member& member = peer.member;
  if (standing.stage == Standing::kWaiting) {
    const bool has_state = standing.has_held || (!member.is_server && standing.roster != 0);
    if (const auto known = line_of(member, State::kWaiting)) {
      if (known->standing.dial <= standing.dial) return;
      return peer.dismiss(std::nullopt);
    }
    if (!has_state || is_away(member)) return;
  } else if (standing.stage == Standing::kAway &&
             std::any_of(peers_.begin(), peers_.end(), [&](const auto& other) {
               return !other.second->is_gone() && other.second->member.process == member.process;
             })) {
    return peer.dismiss(std::nullopt);
  }
  throw Failure(Cause::kPeerLost, member.name() +
                                      " was cut off for too long. The job has dropped it, and has "
                                      "gone on under the scheduler at " +
                                      address_ + ".");
}

void Membership::enrol(const std::shared_ptr<Peer>& peer) {
  peer->link->tag = next_tag_++;
  peers_.emplace(peer->link->tag, peer);
  note_line(peer);
}

void Membership::note_line(const std::shared_ptr<Peer>& peer) {
  auto& lines = lines_[peer->member.process];
  const auto has_expired = [](const auto& line) { return line.expired(); };
  erase_where(lines, has_expired);
  lines.push_back(peer);
}

// Whether the process has yet to come back from the last generation. The job's end dismisses such a
// peer, so `away_` is searched too.
bool Membership::is_away(const Member& member) const {
  return line_of(member, State::kAway) != nullptr ||
         std::any_of(away_.begin(), away_.end(),
                     [&](const auto& peer) { return peer->member.process == member.process; });
}

std::shared_ptr<Peer> Membership::line_of(const Member& member, State state) const {
  const auto found = lines_.find(member.process);
  if (found == lines_.end()) return nullptr;
  for (const auto& line : found->second) {
    if (auto peer = line.lock(); peer != nullptr && peer->state == state) return peer;
  }
  return nullptr;
}

void Membership::add_to_waiting(const std::shared_ptr<Peer>& peer) {
  const bool is_server = peer->member.is_server;
  if (generation_ && !is_server && !is_elastic() && peer->job.workers <= config_.workers) {
    throw Failure(Cause::kConfig,
                  "The scheduler's job already has all of its roles. Check DMLC_PS_ROOT_PORT, "
                  "DMLC_WORKER_ID and DMLC_NUM_WORKER.");
  }
  // A member that searches gives up a link that is slow to answer, and may then come again.
  if (const auto known = line_of(peer->member, State::kWaiting);
      known != nullptr && known->standing.dial < peer->standing.dial) {
    peer->former_rank = known->former_rank;
    peer->broken_links = known->broken_links;
    peer->member.is_latecomer = known->member.is_latecomer;
    known->dismiss(std::nullopt);
  }
  enrol(peer);
  successors_.tell(*peer);
  waiting_.push_back(peer);
  needs_roster_update_ = true;
  while (const auto former = line_of(peer->member, State::kAway)) {
    peer->former_rank = former->member.rank;
    peer->broken_links = former->broken_links;
    peer->member.is_latecomer = former->member.is_latecomer;
    former->dismiss(std::nullopt);
  }
  if (generation_ && !is_server && peer->member.local_rank == 0) {
    peer->send(Control::kWarning,
               std::string("The job is running. This worker waits for its next ") +
                   (is_elastic() ? "commit()." : "suspend() and resume()."));
  }
  if (generation_ || is_server || (peer->is_newcomer() && !is_before_first_generation())) return;
  if (peer->resumes && !std::exchange(has_fixed_size_, true)) {
    config_.workers = peer->job.workers;
    config_.servers = peer->job.servers;
  }
  if (!waiting_since_) waiting_since_ = now();
}

}  // namespace bps

// How a Membership hears from its members, notices who is lost, and ends the job.
#include "ps_core/control/scheduler/membership.h"

#include <algorithm>
#include <set>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/reasons.h"

namespace bps {
namespace {

constexpr double kCheckSeconds = 0.2;
// After a failure at start-up, the scheduler stays this long for roles that are still on their way.
constexpr double kLingerSeconds = 10;
// After a failure, the members have this long to read their last message and hang up.
constexpr double kDisconnectSeconds = 2;
constexpr const char* kSaidGoodbye = "it has left";

}  // namespace

Membership::Membership(Channel& channel, JobConfig config, std::string address,
                       const Timeouts& timeouts)
    : channel_(channel),
      address_(std::move(address)),
      config_(std::move(config)),
      timeouts_(timeouts),
      roles_not_seen_(config_.workers + config_.servers),
      last_check_(now()),
      united_at_(last_check_) {
  channel.receiver = this;
  if (!timeouts.starts_with_a_rank) waiting_since_ = last_check_;
}

void Membership::on_message(Link& link, const Label& label, Buffer payload) {
  Reader reader(std::move(payload));
  try {
    if (type_of(label) == Control::kGoodbye) {
      link.close();
      return on_closed(link, kSaidGoodbye);
    }
    if (link.tag < 0) return on_unregistered(link, type_of(label), reader);
    const std::shared_ptr<Peer> peer = peers_.at(link.tag);
    if (!peer->is_gone()) on_member(peer, type_of(label), reader);
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  } catch (const Failure& failure) {
    if (!is_elastic() || failure.cause() != Cause::kPeerLost) return end(failure);
    begin_regrouping(failure);  // A rank has left although the others need it.
    some_have_finished_ = false;
  }
}

void Membership::on_closed(Link& link, const std::string& reason) {
  const auto entry = peers_.extract(link.tag);
  if (entry.empty()) return status_server_.forget(link);
  const std::shared_ptr<Peer>& peer = entry.mapped();
  // A line that has been dismissed says nothing of its process, which may have a newer one.
  if (!peer->is_gone() && (is_refusal(reason) || reason == kSaidGoodbye)) strike_off_if_sure(*peer);
  lose(peer,
       {Cause::kPeerLost, peer->member.name() + " " + gone_text(reason) + partition_hint(*peer)});
}

// If the scheduler's own host is cut off, all other hosts seem lost to it. Returns a sentence that
// says so if the silent hosts outnumber the one host, at most, that it still hears.
std::string Membership::partition_hint(const Peer& lost) const {
  const auto is_silent = [](const Peer& peer) {
    return awake_since(peer.last_heard) > peer.timeout / 2;
  };
  if (lost.is_gone() || !is_silent(lost)) return "";
  std::set<std::string> silent{lost.member.machine};
  std::set<std::string> heard;
  for (const auto& [tag, peer] : peers_) {
    if (!peer->is_gone()) (is_silent(*peer) ? silent : heard).insert(peer->member.machine);
  }
  if (heard.size() > 1 || silent.size() <= heard.size()) return "";
  return " But the scheduler at " + address_ + " hears from " +
         (heard.empty() ? "no host" : "only one host") + ", so check its own network too.";
}

void Membership::on_heartbeat(Peer& peer, Reader& reader) const {
  const auto sent_at = reader.get<double>();
  const auto echo = reader.get<double>();
  const double time = peer.last_heard;
  if (echo != 0)
    peer.followed_at = std::max(peer.followed_at, std::min(time, echo - clock_offset_));
  peer.send(Control::kHeartbeat, sent_at, time + clock_offset_, time - united_at_);
}

void Membership::on_member(const std::shared_ptr<Peer>& peer, Control type, Reader& reader) {
  peer->last_heard = now();
  if (type == Control::kHeartbeat) return on_heartbeat(*peer, reader);
  if (type == Control::kAbort) {
    const Failure failure = read_failure(reader);
    electorate_.strike_off(peer->member.process);
    return lose(peer, failure);
  }
  if (type == Control::kClock) {
    return peer->send(type, reader.get<double>(), peer->last_heard + clock_offset_);
  }
  // The takeover has done without these.
  if (type == Control::kNews || type == Control::kGathering) return;
  if (type == Control::kSample) return status_server_.on_sample(*peer, reader);
  if (type == Control::kHolding) return holders_.on_answer(*peer, reader);
  if (peer->state == State::kWaiting) throw Garbled();
  if (peer->state == State::kAway) {  // Its other messages concern a generation that has ended.
    if (type != Control::kFinished) return;
    some_have_finished_ = needs_roster_update_ = true;
    electorate_.strike_off(peer->member.process);
    return peer->dismiss(std::nullopt);
  }
  if (type == Control::kHold) return holders_.want();
  if (type == Control::kUnreachable) return on_unreachable_holder(*peer, reader);
  needs_roster_update_ |= type == Control::kReady && !waiting_.empty();
  const auto loss = generation_->on_message(*peer, type, reader);
  note_start();
  if (loss) {
    strike_off_if_sure(*loss->peer);  // It has just answered a probe, and is about to be told.
    lose(loss->peer, {Cause::kPeerLost, loss->cause});
  } else if (generation_->is_over()) {
    begin_regrouping(std::nullopt);
  }
}

void Membership::on_unreachable_holder(const Peer& rank, Reader& reader) {
  const std::shared_ptr<Peer> holder = holders_.find(reader.get<std::string>());
  const std::string reason = reader.get<std::string>().substr(0, kMaxTextBytes);
  if (holder == nullptr) return;
  lose(holder, {Cause::kPeerLost, holder->member.name() + " is gone for the tables of " +
                                      rank.member.name() + ": " + reason +
                                      ". It crashed, was killed or is cut off; check its log."});
}

// A peer turns to a successor only a timeout after the last heartbeat that it has got. If it leaves
// before that, it has been in no other part of the job.
void Membership::strike_off_if_sure(const Peer& peer) {
  if (now() - peer.followed_at < peer.silence_limit()) electorate_.strike_off(peer.member.process);
}

// Whoever still follows this scheduler turns to the successor too, once the line is closed.
void Membership::stand_down() {
  ended_at_ = now();
  has_stood_down_ = true;
  failure_.emplace(Cause::kPeerLost,
                   "The scheduler at " + address_ +
                       " stands down. It was paused for longer than BYTEPS_TIMEOUT, so the job has "
                       "turned to a successor.");
  for (const auto& [tag, peer] : peers_) {
    peer->state = State::kGone;
    peer->link->close();
  }
}

// A lost rank fails the job, unless the job is elastic or does not count on that rank. A lost
// server never fails it.
void Membership::lose(const std::shared_ptr<Peer>& peer, const Failure& failure) {
  const State state = peer->state;
  if (state == State::kGone) return;
  const double paused = now() - peer->followed_at - awake_since(peer->followed_at);
  if (successors_.exist() && peer->link != nullptr && paused > peer->timeout) return stand_down();
  needs_roster_update_ = true;
  const bool is_server = peer->member.is_server;
  const bool is_awaited =
      state == State::kWaiting && (is_before_first_generation() || peer->resumes);
  if (!is_server && (is_awaited || (state == State::kInRoster && !is_elastic())))
    return end(failure);
  peer->dismiss(Failure(failure.cause(), failure.what() + std::string(" The job has dropped it.")));
  if (is_server) {
    peer->loss_message = failure.what();
    if (state == State::kInRoster) generation_->on_server_lost(*peer);
    if (state == State::kAway) waiting_.push_back(peer);
    note_start();
  } else if (state == State::kInRoster) {
    begin_regrouping(failure);
  } else if (!peer->is_newcomer() || state == State::kAway) {
    regrouping_cause_ = regrouping_cause_.value_or(failure);
    also_lost_.push_back(peer->member.name());
  }
}

std::pair<Overview, Peers> Membership::snapshot() const {
  if (ended_at_) return {{Overview::kEnded, failure_ ? failure_->what() : ""}, {}};
  Peers peers = generation_ ? generation_->roster() : Peers();
  for (const Peers* others : {&away_, &waiting_}) {
    std::copy_if(others->begin(), others->end(), std::back_inserter(peers),
                 [](const auto& peer) { return !peer->is_gone(); });
  }
  if (!generation_) {
    return {{is_before_first_generation() ? Overview::kGathering : Overview::kRegrouping,
             cause_prefix() + missing_},
            peers};
  }
  if (generation_->is_running()) return {{Overview::kRunning, ""}, peers};
  const auto stage = generations_ == 1 ? Overview::kGathering : Overview::kRegrouping;
  return {{stage, "The roles are connecting to each other."}, peers};
}

double Membership::do_due_work() {
  const double time = now();
  try {
    if (!ended_at_ && needs_roster_update_ && time >= next_roster_update_) {
      needs_roster_update_ = false;
      update_roster();
      // Spend at most about a tenth of the time here. In a large job, several arrivals then share
      // one update.
      next_roster_update_ = time + 10 * (now() - time);
    }
    if (!ended_at_ && awake_since(last_check_) >= kCheckSeconds) check_timeouts();
    if (!ended_at_ && generation_) holders_.update(*generation_, waiting_);
  } catch (const Failure& failure) {
    end(failure);
  }
  if (!needs_roster_update_ || ended_at_) return kCheckSeconds;
  return std::clamp(next_roster_update_ - now(), 0.0, kCheckSeconds);
}

void Membership::check_timeouts() {
  united_at_ = last_check_ = now();
  for (const auto& [tag, peer] : peers_) {
    if (peer->is_gone()) continue;
    if (!peer->member.is_server) united_at_ = std::min(united_at_, peer->followed_at);
    const double silent = awake_since(peer->last_heard);
    if (silent > peer->silence_limit()) {
      lose(peer,
           {Cause::kPeerLost, peer->member.name() + " stopped answering " + seconds_text(silent) +
                                  " ago. Check that host and its log, or raise "
                                  "BYTEPS_TIMEOUT." +
                                  partition_hint(*peer)});
    } else if (peer->state == State::kWaiting && !peer->member.is_server && generation_ &&
               awake_since(peer->came_at) > timeouts_.start) {
      peer->dismiss(Failure(Cause::kPeerLost,
                            "The running job did not take this worker in within " +
                                seconds_text(timeouts_.start) + " (BYTEPS_START_TIMEOUT)."));
    }
  }
  if (waiting_since_ && !ended_at_ && !needs_roster_update_)
    check_start_timeout(awake_since(*waiting_since_));
}

void Membership::end(std::optional<Failure> failure) {
  if (ended_at_) return;
  ended_at_ = now();
  failure_ = std::move(failure);
  const Failure too_late(Cause::kPeerLost, "The job has ended before it took this worker in.");
  for (const auto& [tag, peer] : peers_) {
    const bool is_left_out = peer->state == State::kWaiting && !peer->member.is_server;
    peer->dismiss(is_left_out ? failure_.value_or(too_late) : failure_);
  }
}

bool Membership::can_exit() const {
  if (!ended_at_) return false;
  if (has_stood_down_) return true;
  const double since = awake_since(*ended_at_);
  if (roles_not_seen_ > 1e-6 && since < kLingerSeconds) return false;
  if (failure_) return peers_.empty() || since > kDisconnectSeconds;
  // A member whose line is healing would take the scheduler's exit for a failure.
  return std::all_of(peers_.begin(), peers_.end(), [](const auto& entry) {
    return awake_since(entry.second->last_heard) > entry.second->silence_limit();
  });
}

}  // namespace bps

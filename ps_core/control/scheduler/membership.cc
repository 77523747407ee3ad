#include "ps_core/control/scheduler/membership.h"

#include <algorithm>
#include <set>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/erase_where.h"
#include "transports/log.h"
#include "transports/reasons.h"

namespace bps {
namespace {

using State = Peer::State;

constexpr double kCheckSeconds = 0.2;
// After a failure at start-up, the scheduler stays this long for roles that are still on their way.
constexpr double kLingerSeconds = 10;
// After a failure, the members have this long to read their last message and hang up.
constexpr double kDisconnectSeconds = 2;
constexpr const char* kSaidGoodbye = "it has left";

bool has_survivor(const Peers& peers) {
  return std::any_of(peers.begin(), peers.end(), [](const auto& peer) {
    return !peer->member.is_server && !peer->is_gone() &&
           (peer->state == State::kAway || !peer->is_newcomer());
  });
}

size_t count_workers(const Peers& some, const Peers& others) {
  std::set<std::string> launches;
  for (const Peers* peers : {&some, &others}) {
    for (const auto& peer : *peers) {
      if (!peer->member.is_server) launches.insert(peer->member.launch);
    }
  }
  return launches.size();
}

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

// Once the job has ended, those that were away are dismissed, but still count.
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

void Membership::note_start() {
  if (!generation_ || !generation_->is_running() || ended_at_) return;
  if (std::exchange(last_started_, generation_->id()) == generation_->id()) return;
  std::vector<Member> members;
  for (const auto& peer : generation_->roster()) members.push_back(peer->member);
  electorate_.begin(members);
  successors_.choose(generation_->roster(), waiting_);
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

void Membership::begin_regrouping(const std::optional<Failure>& failure) {
  const Peers roster = std::exchange(generation_, nullptr)->roster();
  holders_.end_generation();
  regrouping_cause_ = failure;
  has_fixed_size_ = some_have_finished_ = false;
  needs_roster_update_ = true;
  for (const auto& peer : roster) {
    if (peer->is_gone()) {
      if (peer->member.is_server) waiting_.push_back(peer);
    } else if (peer->has_finished) {
      some_have_finished_ = true;
      electorate_.strike_off(peer->member.process);
      peer->dismiss(std::nullopt);
    } else {
      peer->state = State::kAway;
      away_.push_back(peer);
    }
  }
  if (!has_survivor(away_)) return end(some_have_finished_ ? std::nullopt : failure);
  for (const auto& peer : away_) {
    peer->send(Control::kRegrouping, std::string(failure ? failure->what() : ""));
  }
}

std::string Membership::cause_prefix() const {
  return regrouping_cause_ ? regrouping_cause_->what() + std::string(" ") : "";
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

void Membership::update_roster() {
  erase_where(away_, [](const auto& peer) { return peer->is_gone(); });
  erase_where(waiting_, [this](const auto& peer) {
    return peer->is_gone() && (generation_ || !peer->member.is_server);
  });
  if (generation_) return handle_late_arrivals();
  if (!is_before_first_generation() && !has_survivor(away_) && !has_survivor(waiting_)) {
    return end(some_have_finished_ ? std::nullopt : regrouping_cause_);
  }
  check_quorum();
  if (!has_fixed_size_ && !is_elastic()) return;
  // A rank that dies while it is suspended matters only if the others count on it.
  if (!is_elastic() && regrouping_cause_ && count_workers(waiting_, away_) < config_.workers) {
    return end(regrouping_cause_);
  }
  JobConfig config = config_;
  if (some_have_finished_)
    // Once some ranks have finished, little is left to do, so one rank is enough.
    config.min_ranks = std::min(config.min_ranks, 1U);
  RosterAttempt attempt = has_fixed_size_ ? build_roster_by_config(config, waiting_, away_,
                                                                   is_before_first_generation())
                                          : build_roster_from_survivors(config, waiting_, away_);
  missing_ = attempt.missing;
  if (attempt.roster.empty()) return;
  if (!is_before_first_generation()) Successors::tell_standbys(attempt.roster, waiting_);
  generation_ = std::make_unique<Generation>(std::move(attempt.roster), generations_++);
  erase_where(waiting_, [](const auto& peer) { return peer->state != State::kWaiting; });
  warn_of_further_losses();
  waiting_since_.reset();
  next_reminder_ = roles_not_seen_ = 0;
}

void Membership::check_quorum() const {
  Electorate::Processes present;
  for (const Peers* peers : {&away_, &waiting_}) {
    for (const auto& peer : *peers) {
      if (!peer->is_gone()) present.insert(peer->member.process);
    }
  }
  const std::string objection = electorate_.objection_to(present);
  if (objection.empty()) return;
  throw Failure(Cause::kPeerLost, cause_prefix() + objection);
}

void Membership::warn_of_further_losses() {
  if (also_lost_.empty()) return;
  generation_->warn_user("Lost while the job regrouped: " + listed(std::exchange(also_lost_, {})) +
                         ".");
}

// While a generation runs, a new server replaces a lost one or stands by, and the ranks of an
// elastic job hear of new workers.
void Membership::handle_late_arrivals() {
  if (!generation_->is_running()) return;
  for (const auto& peer : waiting_) {
    if (!peer->member.is_server) continue;
    try {
      if (generation_->replace_lost_server(peer) || std::exchange(peer->stands_by, true)) continue;
      peer->send(Control::kWarning,
                 std::string("The job has all of its servers (DMLC_NUM_SERVER). This one stands by "
                             "to replace one that is lost."));
    } catch (const Failure& failure) {
      peer->dismiss(failure);
    }
  }
  erase_where(waiting_, [](const auto& peer) { return peer->state != State::kWaiting; });
  successors_.update_standbys(waiting_);
  if (is_elastic() && !ranks_of_complete_new_workers(waiting_).empty())
    generation_->announce_newcomers();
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

void Membership::check_start_timeout(double waited) {
  const std::string span = seconds_text(waited);
  const double interval = timeouts_.reminder();
  if (waited > timeouts_.start) {
    roles_not_seen_ = 0;
    if (has_fixed_size_ || away_.empty()) {
      throw Failure(Cause::kPeerLost, cause_prefix() + "The job did not come together within " +
                                          span + " (BYTEPS_START_TIMEOUT). " + missing_);
    }
    for (const auto& peer : away_) {
      lose(peer, {Cause::kPeerLost, peer->member.name() + " did not come back within " + span +
                                        " (BYTEPS_START_TIMEOUT)."});
    }
  } else if (waited > next_reminder_ + interval) {
    next_reminder_ = waited;
    const std::string reminder =
        cause_prefix() + "Waiting for the job since " + span + ". " + missing_;
    log(Level::kWarning, reminder);
    for (const auto& peer : waiting_) {
      if (peer->member.local_rank == 0 && !peer->member.addresses[0].network.empty()) {
        peer->send(Control::kWarning, reminder);
      }
    }
  }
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

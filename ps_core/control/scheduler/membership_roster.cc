// How a Membership gets from one generation to the next: it lets the members regroup, waits until
// they make up a roster, and starts the generation.
#include <algorithm>
#include <set>

#include "ps_core/control/scheduler/membership.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/erase_where.h"
#include "transports/log.h"

namespace bps {
namespace {

bool has_survivor(const Peers& peers) {
  return std::any_of(peers.begin(), peers.end(), [](const auto& peer) {
    return !peer->member.is_server && !peer->is_gone() &&
           (peer->state == Peer::State::kAway || !peer->is_newcomer());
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
  // Once some ranks have finished, little is left to do, so one rank is enough.
  if (some_have_finished_) config.min_ranks = std::min(config.min_ranks, 1U);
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

void Membership::note_start() {
  if (!generation_ || !generation_->is_running() || ended_at_) return;
  if (std::exchange(last_started_, generation_->id()) == generation_->id()) return;
  std::vector<Member> members;
  for (const auto& peer : generation_->roster()) members.push_back(peer->member);
  electorate_.begin(members);
  successors_.choose(generation_->roster(), waiting_);
}

}  // namespace bps

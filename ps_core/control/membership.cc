#include "ps_core/control/membership.h"

#include <algorithm>
#include <set>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

using State = Peer::State;

constexpr double kCheckSeconds = 0.2;
// After a failure at start-up, roles that are still on their way should hear of it too.
constexpr double kLingerSeconds = 10;
constexpr double kFarewellSeconds = 2;

template <typename Predicate>
void erase_if(Peers& peers, Predicate predicate) {
  peers.erase(std::remove_if(peers.begin(), peers.end(),
                             [&](const auto& peer) { return predicate(*peer); }),
              peers.end());
}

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

bool is_on_network(const std::string& address) {
  return !address.empty() && address.rfind("127.", 0) != 0 && address.rfind("::1:", 0) != 0;
}

}  // namespace

Membership::Membership(Terms terms, const ControlAddress& address, const Timeouts& timeouts)
    : channel_(address, *this, timeouts.peer),
      address_(address.address),
      terms_(std::move(terms)),
      timeouts_(timeouts),
      is_open_(address.key.empty()),
      is_on_network_(address.van == "tcp" && is_on_network(address.address)),
      roles_untold_(terms_.workers + terms_.servers),
      last_check_(now()) {
  if (!timeouts.starts_with_a_rank) gathering_since_ = last_check_;
}

void Membership::on_message(Link& link, const Label& label, Buffer payload) {
  Reader reader(std::move(payload));
  try {
    if (link.tag < 0) return on_newcomer(link, type_of(label), reader);
    const std::shared_ptr<Peer> peer = peers_.at(link.tag);
    if (!peer->is_gone()) on_member(peer, type_of(label), reader);
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  } catch (const Failure& failure) {
    if (!is_elastic() || failure.cause() != Cause::kPeerLost) return end(failure);
    begin_recess(failure);  // A rank has left although the others need it.
    some_have_finished_ = false;
  }
}

void Membership::on_closed(Link& link, const std::string& reason) {
  const auto entry = peers_.extract(link.tag);
  if (entry.empty()) return status_desk_.forget(link);
  const std::shared_ptr<Peer>& peer = entry.mapped();
  lose(peer, {Cause::kPeerLost, peer->member.name() + " is gone: " + reason +
                                    ". It crashed, was killed or is cut off; check its log." +
                                    self_doubt(*peer)});
}

// To a scheduler that is cut off, everybody seems lost but those on its own host.
std::string Membership::self_doubt(const Peer& lost) const {
  const auto is_silent = [time = now()](const Peer& peer) {
    return time - peer.last_heard > peer.timeout / 2;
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

// What is wrong with a role ends the job only until that has begun.
void Membership::on_newcomer(Link& link, Control type, Reader& reader) {
  if (type == Control::kHeartbeat) return;
  if (type == Control::kStatus) return status_desk_.on_question(link, reader);
  if (type != Control::kJoin && type != Control::kAbort) throw Garbled();
  try {
    if (type == Control::kAbort) {  // From a launcher whose ranks never got as far as joining.
      roles_untold_ -= 1;
      throw read_failure(reader);
    }
    if (reader.get<uint32_t>() != kProtocolVersion) {
      throw Failure(Cause::kConfig,
                    "A role runs another version of byteps_like than the scheduler. Install the "
                    "same version on every host.");
    }
    const auto peer = std::make_shared<Peer>(reader.get<Application>(), channel_, link, now());
    roles_untold_ -= 1.0 / std::max(peer->member.local_size, 1U);
    if (ended_at_ && peer->member.is_server) return peer->dismiss(failure_);
    if (ended_at_) throw failure_.value_or(Failure(Cause::kPeerLost, "The job has ended."));
    peer->check(terms_);
    take_in(peer);
  } catch (const Failure& failure) {
    if (is_first()) end(failure);
    channel_.send(link, failure_.value_or(failure));
  }
}

void Membership::take_in(const std::shared_ptr<Peer>& peer) {
  const bool is_server = peer->member.is_server;
  if (generation_ && !is_server && !is_elastic() && peer->terms.workers <= terms_.workers) {
    throw Failure(Cause::kConfig,
                  "The scheduler's job already has all of its roles. Check DMLC_PS_ROOT_PORT, "
                  "DMLC_WORKER_ID and DMLC_NUM_WORKER.");
  }
  peer->link->tag = next_tag_++;
  peers_.emplace(peer->link->tag, peer);
  waiting_.push_back(peer);
  has_news_ = true;
  for (const auto& former : away_) {
    if (former->is_gone() || former->member.process != peer->member.process) continue;
    peer->former_rank = former->member.rank;
    peer->broken_links = former->broken_links;
    peer->member.is_latecomer = former->member.is_latecomer;
    former->dismiss(std::nullopt);
  }
  if (generation_ && !is_server && peer->member.local_rank == 0) {
    peer->send(Control::kNotice,
               std::string("The job is running. This worker waits for its next ") +
                   (is_elastic() ? "commit()." : "suspend() and resume()."));
  }
  if (generation_ || is_server || (peer->is_newcomer() && !is_first())) return;
  if (peer->resumes && !std::exchange(goes_by_terms_, true)) {
    terms_.workers = peer->terms.workers;
    terms_.servers = peer->terms.servers;
  }
  if (!gathering_since_) gathering_since_ = now();
}

void Membership::on_member(const std::shared_ptr<Peer>& peer, Control type, Reader& reader) {
  peer->last_heard = now();
  if (type == Control::kHeartbeat) return peer->send(Control::kHeartbeat);
  if (type == Control::kAbort) return lose(peer, read_failure(reader));
  if (type == Control::kClock) return peer->send(type, reader.get<double>(), peer->last_heard);
  if (type == Control::kSample) return status_desk_.on_sample(*peer, reader);
  if (peer->state == State::kWaiting) throw Garbled();
  if (peer->state == State::kAway) {  // The rest is about a generation that has ended.
    if (type != Control::kFinished) return;
    some_have_finished_ = has_news_ = true;
    return peer->dismiss(std::nullopt);
  }
  has_news_ |= type == Control::kReady && !waiting_.empty();
  if (const auto loss = generation_->on_message(*peer, type, reader)) {
    lose(loss->peer, {Cause::kPeerLost, loss->cause});
  } else if (generation_->is_over()) {
    begin_recess(std::nullopt);
  }
}

void Membership::lose(const std::shared_ptr<Peer>& peer, const Failure& failure) {
  const State state = peer->state;
  if (state == State::kGone) return;
  has_news_ = true;
  const bool is_server = peer->member.is_server;
  const bool is_awaited = state == State::kWaiting && (is_first() || peer->resumes);
  if (!is_server && (is_awaited || (state == State::kSeated && !is_elastic()))) return end(failure);
  peer->dismiss(Failure(failure.cause(), failure.what() + std::string(" The job has dropped it.")));
  if (is_server) {
    peer->fate = failure.what();
    if (state == State::kSeated) generation_->vacate(*peer);
    if (state == State::kAway) waiting_.push_back(peer);
  } else if (state == State::kSeated) {
    begin_recess(failure);
  } else if (!peer->is_newcomer() || state == State::kAway) {
    cause_of_recess_ = cause_of_recess_.value_or(failure);
    also_lost_.push_back(peer->member.name());
  }
}

void Membership::begin_recess(const std::optional<Failure>& failure) {
  const Peers roster = std::exchange(generation_, nullptr)->roster();
  cause_of_recess_ = failure;
  goes_by_terms_ = some_have_finished_ = false;
  has_news_ = true;
  for (const auto& peer : roster) {
    if (peer->is_gone()) {
      if (peer->member.is_server) waiting_.push_back(peer);
    } else if (peer->has_finished) {
      some_have_finished_ = true;
      peer->dismiss(std::nullopt);
    } else {
      peer->state = State::kAway;
      away_.push_back(peer);
    }
  }
  if (!has_survivor(away_)) return end(some_have_finished_ ? std::nullopt : failure);
  for (const auto& peer : away_) {
    peer->send(Control::kRecess, std::string(failure ? failure->what() : ""));
  }
}

std::pair<Overview, Peers> Membership::survey() const {
  if (ended_at_) return {{Overview::kEnded, failure_ ? failure_->what() : ""}, {}};
  Peers peers = generation_ ? generation_->roster() : Peers();
  for (const Peers* others : {&away_, &waiting_}) {
    std::copy_if(others->begin(), others->end(), std::back_inserter(peers),
                 [](const auto& peer) { return !peer->is_gone(); });
  }
  if (!generation_) {
    const std::string cause = cause_of_recess_ ? cause_of_recess_->what() + std::string(" ") : "";
    return {{is_first() ? Overview::kGathering : Overview::kRecess, cause + missing_}, peers};
  }
  if (generation_->is_running()) return {{Overview::kRunning, ""}, peers};
  return {{Overview::kGathering, "The roles are connecting to each other."}, peers};
}

double Membership::attend() {
  const double time = now();
  try {
    if (!ended_at_ && has_news_ && time >= next_roll_call_) {
      has_news_ = false;
      call_the_roll();
      next_roll_call_ = time + 10 * (now() - time);  // In a large job, several arrivals share one.
    }
    if (!ended_at_ && time - last_check_ >= kCheckSeconds) check_clocks(time);
  } catch (const Failure& failure) {
    end(failure);
  }
  if (!has_news_ || ended_at_) return kCheckSeconds;
  return std::clamp(next_roll_call_ - now(), 0.0, kCheckSeconds);
}

void Membership::call_the_roll() {
  erase_if(away_, [](const Peer& peer) { return peer.is_gone(); });
  erase_if(waiting_, [this](const Peer& peer) {
    return peer.is_gone() && (generation_ || !peer.member.is_server);
  });
  if (generation_) return seat_latecomers();
  if (!is_first() && !has_survivor(away_) && !has_survivor(waiting_)) {
    return end(some_have_finished_ ? std::nullopt : cause_of_recess_);
  }
  if (!goes_by_terms_ && !is_elastic()) return;
  // A rank that dies while it is suspended matters only if the others count on it.
  if (!is_elastic() && cause_of_recess_ && count_workers(waiting_, away_) < terms_.workers) {
    return end(cause_of_recess_);
  }
  Terms terms = terms_;
  if (some_have_finished_)
    terms.min_ranks = std::min(terms.min_ranks, 1U);  // Little is left to do.
  RollCall call = goes_by_terms_ ? call_by_terms(terms, waiting_, away_, is_first())
                                 : call_survivors(terms, waiting_, away_);
  missing_ = call.missing;
  if (call.roster.empty()) return;
  generation_ = std::make_unique<Generation>(std::move(call.roster), generations_++);
  erase_if(waiting_, [](const Peer& peer) { return peer.state != State::kWaiting; });
  give_warnings();
  gathering_since_.reset();
  next_reminder_ = roles_untold_ = 0;
}

void Membership::give_warnings() {
  for (const auto& peer : generation_->roster()) {
    is_on_network_ |= is_on_network(peer->member.lanes[0].network);
  }
  if (is_on_network_ && std::exchange(is_open_, false)) {
    generation_->warn(
        "This job listens on the network and has no BYTEPS_JOB_TOKEN, so anybody who can reach it "
        "could join. Give every role the same secret in that variable.");
  }
  if (also_lost_.empty()) return;
  generation_->warn("Lost while the job regrouped: " + listed(std::exchange(also_lost_, {})) + ".");
}

void Membership::seat_latecomers() {
  if (!generation_->is_running()) return;
  for (const auto& peer : waiting_) {
    if (!peer->member.is_server) continue;
    try {
      if (generation_->seat(peer) || std::exchange(peer->stands_by, true)) continue;
      peer->send(Control::kNotice,
                 std::string("The job has all of its servers (DMLC_NUM_SERVER). This one stands by "
                             "to replace one that is lost."));
    } catch (const Failure& failure) {
      peer->dismiss(failure);
    }
  }
  erase_if(waiting_, [](const Peer& peer) { return peer.state != State::kWaiting; });
  if (is_elastic() && !whole_newcomers(waiting_).empty()) generation_->announce_newcomers();
}

void Membership::check_clocks(double time) {
  // If this process was stopped itself, that time says nothing about the others.
  const double asleep = std::max(time - std::exchange(last_check_, time) - 1, 0.0);
  for (const auto& [tag, peer] : peers_) {
    if (peer->is_gone()) continue;
    peer->last_heard = std::min(peer->last_heard + asleep, time);
    const double silent = time - peer->last_heard;
    if (silent > peer->timeout) {
      lose(peer,
           {Cause::kPeerLost, peer->member.name() + " stopped answering " + seconds_text(silent) +
                                  " ago. Check that host and its log, or raise "
                                  "BYTEPS_TIMEOUT." +
                                  self_doubt(*peer)});
    } else if (peer->state == State::kWaiting && !peer->member.is_server && generation_ &&
               time - peer->came_at > timeouts_.start) {
      peer->dismiss(Failure(Cause::kPeerLost,
                            "The running job did not take this worker in within " +
                                seconds_text(timeouts_.start) + " (BYTEPS_START_TIMEOUT)."));
    }
  }
  if (gathering_since_ && !ended_at_ && !has_news_) check_gathering(time - *gathering_since_);
}

void Membership::check_gathering(double waited) {
  const std::string span = seconds_text(waited);
  const std::string cause = cause_of_recess_ ? cause_of_recess_->what() + std::string(" ") : "";
  const double interval = timeouts_.reminder();
  if (waited > timeouts_.start) {
    roles_untold_ = 0;
    if (goes_by_terms_ || away_.empty()) {
      throw Failure(Cause::kPeerLost, cause + "The job did not come together within " + span +
                                          " (BYTEPS_START_TIMEOUT). " + missing_);
    }
    for (const auto& peer : away_) {
      lose(peer, {Cause::kPeerLost, peer->member.name() + " did not come back within " + span +
                                        " (BYTEPS_START_TIMEOUT)."});
    }
  } else if (waited > next_reminder_ + interval) {
    next_reminder_ = waited;
    const std::string notice = cause + "Waiting for the job since " + span + ". " + missing_;
    log(Level::kWarning, notice);
    for (const auto& peer : waiting_) {
      if (peer->member.local_rank == 0 && !peer->member.lanes[0].network.empty()) {
        peer->send(Control::kNotice, notice);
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

bool Membership::may_leave() const {
  if (!ended_at_) return false;
  const double since = now() - *ended_at_;
  if (roles_untold_ > 1e-6 && since < kLingerSeconds) return false;
  return peers_.empty() || since > kFarewellSeconds;
}

}  // namespace bps

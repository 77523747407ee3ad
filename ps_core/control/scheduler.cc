#include "ps_core/control/scheduler.h"

#include <algorithm>
#include <random>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr double kTick = 0.2;
constexpr double kReminderSeconds = 30;
// After a failure at start-up, roles that are still on their way should hear of it too.
constexpr double kLingerSeconds = 10;
constexpr double kFarewellSeconds = 2;

}  // namespace

Scheduler::Scheduler(const Terms& terms, const ControlAddress& address, double timeout,
                     double start_timeout, const std::string& problem)
    : channel_(address.van, *this, timeout),
      address_(channel_.van->listen(address.address)),
      admission_(terms),
      start_timeout_(start_timeout),
      roles_untold_(terms.workers + terms.servers),
      began_(now()),
      next_reminder_(began_ + kReminderSeconds),
      last_check_(began_) {
  if (!problem.empty()) end(Failure(Cause::kConfig, "The scheduler cannot start: " + problem));
  thread_ = start_thread("bps-scheduler", [this] { run(); });
}

Scheduler::~Scheduler() {
  stopping_ = true;
  channel_.poller.wake();
  thread_.join();
}

void Scheduler::run() {
  try {
    while (!stopping_ && !may_leave()) {
      channel_.turn(kTick);
      if (phase_ != Phase::kOver) check_clocks();
    }
  } catch (const std::exception& error) {
    end(Failure(Cause::kSystem, std::string("The scheduler failed: ") + error.what()));
    channel_.van->progress();
  }
  channel_.van.reset();
  outcome_.end(failure_);
}

bool Scheduler::may_leave() const {
  if (phase_ != Phase::kOver) return false;
  const double since = now() - ended_at_;
  if (roles_untold_ > 1e-6 && since < kLingerSeconds) return false;
  return since > kFarewellSeconds ||
         std::none_of(peers_.begin(), peers_.end(), [](const Peer& peer) { return peer.link; });
}

void Scheduler::check_clocks() {
  const double time = now();
  if (time - last_check_ < kTick) return;
  // If this process was stopped itself, that time says nothing about the others.
  const double asleep = std::max(time - std::exchange(last_check_, time) - 5 * kTick, 0.0);
  for (Peer& peer : peers_) {
    peer.last_heard += asleep;
    if (peer.link == nullptr || time - peer.last_heard <= peer.timeout) continue;
    lose(peer, "stopped answering " + seconds_text(time - peer.last_heard) +
                   " ago. Check that host and its log, or raise BYTEPS_TIMEOUT.");
  }
  if (phase_ != Phase::kGathering) return;
  const std::string waited = seconds_text(time - began_);
  if (time - began_ > start_timeout_) {
    end(Failure(Cause::kPeerLost, "The job did not come together within " + waited +
                                      " (BYTEPS_START_TIMEOUT). " + admission_.missing()));
  } else if (time > next_reminder_) {
    next_reminder_ = time + kReminderSeconds;
    const std::string notice = "Waiting for the job since " + waited + ". " + admission_.missing();
    log(Level::kWarning, notice);
    for (const Peer& peer : peers_) {
      if (peer.member.local_rank == 0 && !peer.member.lanes[0].network.empty()) {
        channel_.send(*peer.link, Control::kNotice, notice);
      }
    }
  }
}

void Scheduler::on_message(Link& link, const Label& label, Buffer payload) {
  Reader reader(std::move(payload));
  try {
    if (link.tag < 0) {
      on_newcomer(link, type_of(label), reader);
    } else if (phase_ != Phase::kOver) {
      on_member(peers_[static_cast<size_t>(link.tag)], type_of(label), reader);
    }
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void Scheduler::on_closed(Link& link, const std::string& reason) {
  if (link.tag < 0) return;
  lose(peers_[static_cast<size_t>(link.tag)],
       "is gone: " + reason + ". It crashed or was killed; check its log.");
}

void Scheduler::lose(Peer& peer, const std::string& how) {
  end(Failure(Cause::kPeerLost, peer.member.name() + " " + how));
  peer.link.reset();
}

void Scheduler::on_newcomer(Link& link, Control type, Reader& reader) {
  if (type == Control::kHeartbeat) return;
  if (type != Control::kJoin && type != Control::kAbort) throw Garbled();
  if (phase_ == Phase::kConnecting || phase_ == Phase::kRunning) {
    channel_.send(link, Failure(Cause::kConfig,
                                "The scheduler's job already has all of its roles. Check "
                                "DMLC_PS_ROOT_PORT, DMLC_WORKER_ID, DMLC_NUM_WORKER and "
                                "DMLC_NUM_SERVER."));
    return;
  }
  try {
    if (type == Control::kAbort) {  // From a launcher whose ranks never got as far as joining.
      roles_untold_ -= 1;
      throw read_failure(reader);
    }
    join(link, reader);
  } catch (const Failure& failure) {
    end(failure);
  }
  if (failure_) channel_.send(link, *failure_);
}

void Scheduler::join(Link& link, Reader& reader) {
  if (reader.get<uint32_t>() != kProtocolVersion) {
    throw Failure(Cause::kConfig,
                  "A role runs another version of byteps_like than the scheduler. Install the "
                  "same version on every host.");
  }
  const auto terms = reader.get<Terms>();
  Peer& peer = peers_.emplace_back(
      Peer{reader.get<Member>(), link.shared_from_this(), reader.get<double>(), now()});
  roles_untold_ -= 1.0 / std::max(peer.member.local_size, 1U);
  try {
    const auto problem = reader.get<std::string>();
    if (phase_ == Phase::kGathering) admission_.admit(terms, peer.member, problem);
  } catch (...) {
    peers_.pop_back();
    throw;
  }
  link.tag = static_cast<int>(peers_.size() - 1);
  if (phase_ == Phase::kGathering && admission_.complete()) send_roster();
}

void Scheduler::send_roster() {
  admission_.assign_ranks();
  phase_ = Phase::kConnecting;
  std::vector<const Peer*> order;
  for (const Peer& peer : peers_) {
    order.push_back(&peer);
    if (!peer.member.is_server) ++ranks_;
  }
  std::sort(order.begin(), order.end(), [](const Peer* a, const Peer* b) {
    return std::tie(a->member.is_server, a->member.rank) <
           std::tie(b->member.is_server, b->member.rank);
  });
  for (size_t next = 0; next < order.size();) {
    Writer piece;
    while (next < order.size() && piece.size() < kMaxPayload / 2) piece.put(order[next++]->member);
    const Buffer payload = piece.finish(channel_.pool);
    for (const Peer* peer : order) Channel::send_payload(*peer->link, Control::kMembers, payload);
  }
  std::random_device random;
  const uint64_t job = uint64_t{random()} << 32 | random();
  for (uint32_t i = 0; i < order.size(); ++i) {
    channel_.send(*order[i]->link, Control::kRosterEnd, job, i);
  }
}

void Scheduler::on_member(Peer& peer, Control type, Reader& reader) {
  peer.last_heard = now();
  switch (type) {
    case Control::kHeartbeat:
      return channel_.send(*peer.link, Control::kHeartbeat);
    case Control::kAbort:
      return end(read_failure(reader));
    case Control::kReady:
      if (phase_ != Phase::kConnecting) throw Garbled();
      if (++ready_ < peers_.size()) return;
      phase_ = Phase::kRunning;
      for (const Peer& each : peers_) channel_.send(*each.link, Control::kStart);
      return;
    case Control::kStalled:
      return on_stalled(peer, reader.get<Stall>());
    case Control::kReply:
      return on_reply(peer, reader);
    case Control::kFinished:
      return on_finished(peer);
    default:
      throw Garbled();
  }
}

void Scheduler::tell_concerned(const StallInquiry& inquiry, Control type) {
  for (const Peer& peer : peers_) {
    if (!inquiry.concerns(peer.member)) continue;
    channel_.send(*peer.link, type, inquiry.stall().group, inquiry.stall().tensor);
  }
}

void Scheduler::on_stalled(Peer& peer, Stall stall) {
  // Ranks report each time that their wait has doubled. One warning does for all of them.
  if (stall.concern == Concern::kWarning) {
    if (now() - last_warning_ < 0.45 * stall.waited) return;
    last_warning_ = now();
  }
  // Routine questions are soon asked again, and must not crowd out the others.
  if (!inquiry_) {
    inquire(peer, std::move(stall));
  } else if (stall.concern == Concern::kWarning || stall.concern == Concern::kFatal) {
    next_stall_ = std::make_unique<std::pair<Peer*, Stall>>(&peer, std::move(stall));
  }
}

void Scheduler::inquire(Peer& peer, Stall stall) {
  stalled_peer_ = &peer;
  tell_concerned(inquiry_.emplace(std::move(stall), ranks_, peer.timeout), Control::kQuery);
}

void Scheduler::on_reply(const Peer& peer, Reader& reader) {
  if (!inquiry_) throw Garbled();
  inquiry_->record(peer.member, peer.finished, reader.get<Testimony>());
  if (!inquiry_->complete()) return;
  const StallInquiry inquiry = std::move(*inquiry_);
  inquiry_.reset();
  conclude(inquiry);
  if (const auto next = std::move(next_stall_)) inquire(*next->first, std::move(next->second));
}

void Scheduler::conclude(const StallInquiry& inquiry) {
  if (!inquiry.still_stalled()) return;
  const Concern concern = inquiry.stall().concern;
  if (concern == Concern::kCrossing) {
    if (inquiry.crossed()) tell_concerned(inquiry, Control::kCrossed);
  } else if (inquiry.hopeless()) {
    end(Failure(Cause::kPeerLost, inquiry.report()));
  } else if (inquiry.others_at_work()) {
    return;
  } else if (concern == Concern::kFatal) {
    end(Failure(Cause::kStall,
                inquiry.report() + " If the wait is meant, raise BYTEPS_STALL_TIMEOUT."));
  } else if (concern == Concern::kWarning) {
    channel_.send(*stalled_peer_->link, Control::kNotice, inquiry.report());
  }
}

void Scheduler::on_finished(Peer& peer) {
  if (std::exchange(peer.finished, true)) throw Garbled();
  if (++finished_ == ranks_) return end(std::nullopt);
  if (finished_ != 1) return;
  for (const Peer& each : peers_) {
    if (!each.member.is_server) channel_.send(*each.link, Control::kPeerFinished);
  }
}

void Scheduler::end(std::optional<Failure> failure) {
  if (std::exchange(phase_, Phase::kOver) == Phase::kOver) return;
  failure_ = std::move(failure);
  ended_at_ = now();
  if (ended_at_ - began_ > start_timeout_) roles_untold_ = 0;
  for (const Peer& peer : peers_) {
    if (failure_) {
      channel_.send(*peer.link, *failure_);
    } else {
      channel_.send(*peer.link, Control::kRelease);
    }
  }
}

}  // namespace bps

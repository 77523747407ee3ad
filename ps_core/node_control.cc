// A Node's control thread: what it hears from the scheduler, and what it says unasked.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "ps_core/node.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

using Stage = Outcome::Stage;

// How long a failure that was seen here waits for the scheduler to name the first one.
constexpr double kVerdictSeconds = 2;
constexpr double kClockSeconds = 0.5;
// For a lane to stop. Unless the job has failed, it gets BYTEPS_TIMEOUT if that is more.
constexpr double kStopSeconds = 10;

}  // namespace

void Node::run_errands() {
  std::unique_lock lock(mutex_);
  const auto errands = std::exchange(errands_, {});
  lock.unlock();
  for (const auto& errand : errands) errand();
}

void Node::run_control() {
  std::optional<Failure> failure;
  try {
    while (!released_) {
      run_errands();
      if (reported_ && (!client_->connected() || now() - reported_at_ > kVerdictSeconds)) {
        throw Failure(*reported_);
      }
      launcher_.die_if_orphaned();
      if (now() >= next_sign_of_life_) {
        next_sign_of_life_ = now() + config_.timeouts.heartbeat();
        launcher_.tell_alive(config_.timeouts.peer);
      }
      watch_stalls();
      ask_the_time();
      client_->turn();
    }
  } catch (const Failure& thrown) {
    failure = thrown;
  } catch (const std::exception& error) {
    failure = system_failure(self().name(), error);
  }
  if (!config_.application.problem.empty())
    failure.emplace(Cause::kConfig, config_.application.problem);
  end(released_ ? std::nullopt : failure);
}

void Node::watch_stalls() {
  if (finishing_ || reported_) return;
  try {
    if (const auto stall = stalls_.check()) client_->send(Control::kStalled, *stall);
  } catch (const Failure& failure) {
    report(failure);
  }
}

void Node::on_control(Control type, Reader& reader) {
  switch (type) {
    case Control::kMembers:
      while (reader.left() != 0) roster_.members.push_back(reader.get<Member>());
      return;
    case Control::kRosterEnd:
      roster_.job = reader.get<uint64_t>();
      roster_.generation = reader.get<uint32_t>();
      return start_lanes(reader.get<uint32_t>());
    case Control::kStart:
      if (topology_ == nullptr) throw Garbled();
      launcher_.tell_started(topology_->generation());
      return outcome_.reach(Stage::kRunning);
    case Control::kQuery: {
      const auto group = reader.get<uint64_t>();
      return client_->send(Control::kReply, ledger_.testify(group, reader.get<std::string>()));
    }
    case Control::kCrossed: {
      const auto group = reader.get<uint64_t>();
      const auto operation = ledger_.in_flight(group, reader.get<std::string>());
      if (operation != nullptr) operation->crossed = true;
      return;
    }
    case Control::kNotice:
      return log(Level::kWarning, reader.get<std::string>());
    case Control::kPeerFinished:
      return stalls_.note_finished_peer();
    case Control::kRelease:
      released_ = true;
      return;
    case Control::kRecess:
      return begin_recess(reader.get<std::string>());
    case Control::kNewcomers:
      has_newcomers_ = true;
      return;
    case Control::kProbe:
      return client_->send(Control::kProbe, reader.get<uint64_t>());
    case Control::kServerChange:
      return change_server(reader.get<ServerChange>());
    case Control::kClock:
      return note_the_time(reader);
    case Control::kRecord:
      return record_for_ranks(reader.get<std::string>());
    case Control::kSample:
      if (topology_ == nullptr) throw Garbled();
      return client_->send(type, reader.get<uint64_t>(), Writer(identity(), sample(true)).bytes());
    default:
      throw Garbled();
  }
}

void Node::start_lanes(uint32_t seat) {
  if (topology_ != nullptr || seat >= roster_.members.size()) throw Garbled();
  config_.application.member = roster_.members[seat];
  adopt({std::move(roster_), config_.application.terms.shared_memory});
  site_ = &topology_->sites()[topology_->site_of(seat)];
  lanes_connecting_ = site_->lanes;
  for (uint32_t lane = 0; lane < site_->lanes; ++lane) {
    lanes_.at(lane)->start(*topology_, topology_->endpoint_of(seat, lane));
  }
  for (size_t unused = site_->lanes; unused < lanes_.size(); ++unused) lanes_[unused]->stop();
}

void Node::change_server(ServerChange change) {
  if (topology_ == nullptr || change.kind > ServerChange::kLinked ||
      change.seat - topology_->ranks() >= topology_->sites().size() - topology_->hosts()) {
    throw Garbled();
  }
  if (change.kind == ServerChange::kLost) {
    ledger_.journal().add(Record::kLostServer, now(), change.server.name());
  }
  post_to_all({Lane::Task::kChangeServer, nullptr, nullptr,
               std::make_shared<ServerChange>(std::move(change))});
}

// This comes before operations fail, so that no caller gets a tensor that is still being written.
// Seconds are counted and not read off the clock, since the whole process may be paused meanwhile.
void Node::stop_lanes(const std::string& cause, double patience) {
  const double step = config_.timeouts.heartbeat();
  const auto slice =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(step));
  double left = patience;
  for (const auto& lane : lanes_) {
    while (!lane->ask_to_stop(slice)) {
      launcher_.tell_alive(config_.timeouts.peer);
      left -= step;
      if (left > 0) continue;
      exit_at_once((cause.empty() ? "" : cause + " ") + self().name() +
                   " exits at once, since an I/O thread has not stopped in " +
                   std::to_string(std::lround(patience)) +
                   " s. It may be stuck in the network's library or driver.");
    }
    lane->stop();
  }
}

// Raising is not safe while a lane may yet wake up and write into the caller's tensors.
void Node::exit_at_once(const std::string& message) {
  ledger_.journal().add(Record::kFailure, message);
  stop_recording();
  std::fprintf(stderr, "byteps_like: %s\n", message.c_str());
  launcher_.tell_failure(message);
  std::_Exit(1);
}

// The line to the scheduler stays, so that it can tell a busy rank from a dead one.
void Node::begin_recess(const std::string& cause) {
  stop_lanes(cause, std::max(kStopSeconds, config_.timeouts.peer));
  if (!cause.empty()) ledger_.journal().add(Record::kFailure, cause);
  stop_recording();
  {
    const std::lock_guard lock(mutex_);
    cause_of_recess_ = cause;
  }
  outcome_.reach(Stage::kRecess);
  ledger_.close(cause.empty() ? Failure(Cause::kUsage, "The job is suspended.")
                              : Failure(Cause::kPeerLost, cause));
}

void Node::end(const std::optional<Failure>& failure) {
  client_->close();
  if (failure) {
    stop_lanes(failure->what(), kStopSeconds);
  } else {
    stop_lanes("", std::max(kStopSeconds, config_.timeouts.peer));
  }
  if (failure) ledger_.journal().add(Record::kFailure, std::string(failure->what()));
  stop_recording();  // Its last sample shows what was in flight.
  if (failure) launcher_.tell_failure(failure->what());
  launcher_.tell_left();
  ledger_.close(failure.value_or(Failure(Cause::kUsage, "The job has shut down.")));
  outcome_.end(failure);
}

// A server that cannot record goes on serving.
void Node::record_for_ranks(const std::string& folder) {
  if (topology_ == nullptr || !self().is_server) throw Garbled();
  recorder_.stop();
  try {
    if (!folder.empty() && recorder_.wait_written(kDiskPatience / 10))
      record(folder, 0, UINT64_MAX);
  } catch (const std::system_error& error) {
    log(Level::kWarning, self().name() + " cannot record: " + error.what());
  }
}

void Node::ask_the_time() {
  if (ledger_.journal().state() == Journal::State::kClosed || now() < next_clock_) return;
  next_clock_ = now() + kClockSeconds;
  client_->send(Control::kClock, now());
}

void Node::note_the_time(Reader& reader) {
  const auto asked_at = reader.get<double>();
  ledger_.journal().add(Record::kClock, asked_at, reader.get<double>(), now());
  if (quick_clocks_ == 0) return;
  --quick_clocks_;
  client_->send(Control::kClock, now());
}

}  // namespace bps

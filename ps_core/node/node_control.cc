// A Node's control thread: it handles the scheduler's messages, reports to the scheduler and the
// launcher, and starts and stops the I/O threads.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "ps_core/node/node.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

using Stage = Outcome::Stage;

// After reporting a failure, the node waits this long for the scheduler to name the job's first
// failure. Then it raises its own.
constexpr double kSchedulerAnswerSeconds = 2;
constexpr double kClockSeconds = 0.5;

}  // namespace

void Node::run_tasks() {
  std::unique_lock lock(mutex_);
  const auto tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (const auto& task : tasks) task();
}

void Node::run_control() {
  std::optional<Failure> failure;
  try {
    while (!released_) {
      run_tasks();
      if (reported_ &&
          (!client_->connected() || awake_since(reported_at_) > kSchedulerAnswerSeconds)) {
        throw Failure(*reported_);
      }
      launcher_.die_if_orphaned();
      if (now() >= next_sign_of_life_) {
        next_sign_of_life_ = now() + config_.timeouts.heartbeat();
        launcher_.tell_alive(config_.timeouts.peer);
      }
      // An exception, as from Ctrl-C, may have kept a caller from the task that it had left.
      for (const auto& io_thread : io_threads_) io_thread->wake_for_tasks();
      watch_stalls();
      request_scheduler_time();
      client_->poll();
    }
  } catch (const Failure& thrown) {
    failure = thrown;
  } catch (const std::exception& error) {
    failure = system_failure(self().name(), error);
  }
  if (!config_.registration.problem.empty())
    failure.emplace(Cause::kConfig, config_.registration.problem);
  end(released_ ? std::nullopt : failure);
}

// The job has ended for this process while it was on its way from one generation to the next.
void Node::end_as_the_last_node_did() {
  const std::optional<Failure> failure = config_.deputy->failure();
  released_ = !failure && self().is_server;
  if (!released_) throw failure.value_or(Failure(Cause::kPeerLost, "The job has ended."));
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
    case Control::kRosterEnd:
      if (topology_ != nullptr) throw Garbled();
      return start_io_threads(client_->accept_briefing(reader, config_.registration.job));
    case Control::kStart:
      if (topology_ == nullptr) throw Garbled();
      launcher_.tell_started(topology_->generation());
      return outcome_.reach(Stage::kRunning);
    case Control::kQuery: {
      const auto group = reader.get<uint64_t>();
      OperationStatus status = operation_table_.status_of(group, reader.get<std::string>());
      status.idle = awake_since(now() - status.idle);
      return client_->send(Control::kReply, status);
    }
    case Control::kDeadlocked: {
      const auto group = reader.get<uint64_t>();
      const auto operation = operation_table_.in_flight(group, reader.get<std::string>());
      if (operation != nullptr) operation->deadlocked = true;
      return;
    }
    case Control::kWarning:
      return log(Level::kWarning, reader.get<std::string>());
    case Control::kHoldingUp:
      return log(Level::kWarningWithStack, self().name() + " keeps others waiting for " +
                                               quoted(reader.get<std::string>()) + ".");
    case Control::kPeerFinished:
      return stalls_.note_finished_peer();
    case Control::kRelease:
      released_ = true;
      return;
    case Control::kRegrouping:
      return begin_regrouping(reader.get<std::string>());
    case Control::kNewcomers:
      has_newcomers_ = true;
      return;
    case Control::kProbe:
      return client_->send(Control::kProbe, reader.get<uint64_t>());
    case Control::kServerChange:
      return change_server(reader.get<ServerChange>());
    case Control::kClock:
      return on_scheduler_time(reader);
    case Control::kRecord:
      return record_for_ranks(reader.get<std::string>());
    case Control::kSample:
      return client_->send(type, reader.get<uint64_t>(), Writer(identity(), sample(true)).bytes());
    case Control::kHold:
      return hold_tables(reader.get<uint64_t>());
    case Control::kHolderNews:
      if (topology_ == nullptr) throw Garbled();
      return reader.left() == 0 ? open_tables() : tables_.add_news(reader.get<HolderNews>());
    default:
      throw Garbled();
  }
}

void Node::start_io_threads(Briefing briefing) {
  const uint32_t roster_index = briefing.own_index;
  config_.registration.member = briefing.roster.members[roster_index];
  callers_may_spin_ = callers_can_work() && each_has_a_cpu(briefing.roster.members);
  adopt({std::move(briefing.roster), config_.registration.job.shared_memory});
  site_ = &topology_->sites()[topology_->site_of(roster_index)];
  io_threads_connecting_ = site_->io_thread_count;
  for (uint32_t i = 0; i < site_->io_thread_count; ++i) {
    io_threads_.at(i)->start(*topology_, topology_->endpoint_of(roster_index, i));
  }
  for (size_t unused = site_->io_thread_count; unused < io_threads_.size(); ++unused)
    io_threads_[unused]->stop();
}

void Node::change_server(ServerChange change) {
  if (topology_ == nullptr || change.kind > ServerChange::kLinked ||
      change.roster_index - topology_->ranks() >= topology_->servers()) {
    throw Garbled();
  }
  if (change.kind == ServerChange::kLost) {
    operation_table_.journal().add(Record::kLostServer, now(), change.server.name());
  }
  post_to_all(
      {IoTask::kChangeServer, nullptr, nullptr, std::make_shared<ServerChange>(std::move(change))});
}

// The threads stop before operations fail, so that no caller gets back a tensor that is still being
// written. The slices are counted and not timed, since the whole process may be paused meanwhile.
void Node::stop_threads(const std::string& cause, double timeout) {
  const double step = config_.timeouts.heartbeat();
  const auto slice =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(step));
  double left = timeout;
  const auto stop = [&](auto& thread) {
    while (!thread.ask_to_stop(slice)) {
      launcher_.tell_alive(config_.timeouts.peer);
      left -= step;
      if (left > 0) continue;
      exit_at_once((cause.empty() ? "" : cause + " ") + self().name() +
                   " exits at once, since an I/O thread has not stopped in " +
                   std::to_string(std::lround(timeout)) +
                   " s. It may be stuck in the network's library or driver.");
    }
  };
  for (const auto& io_thread : io_threads_) {
    stop(*io_thread);
    io_thread->stop();
  }
  stop(tables_);
}

// Raising an error is not safe while an I/O thread may yet wake up and write into the caller's
// tensors.
void Node::exit_at_once(const std::string& message) {
  operation_table_.journal().add(Record::kFailure, message);
  stop_recording();
  launcher_.tell_failure(message);
  exit_with_error(message);
}

// The link to the scheduler stays open, so that the scheduler can tell a busy rank from a dead one.
void Node::begin_regrouping(const std::string& cause) {
  stop_threads(cause, std::max(kStopSeconds, config_.timeouts.peer));
  if (!cause.empty()) operation_table_.journal().add(Record::kFailure, cause);
  stop_recording();
  {
    const std::lock_guard lock(mutex_);
    regrouping_cause_ = cause;
  }
  outcome_.reach(Stage::kRegrouping);
  fail_all_calls(cause.empty() ? Failure(Cause::kUsage, "The job is suspended.")
                               : Failure(Cause::kPeerLost, cause));
}

void Node::end(const std::optional<Failure>& failure) {
  client_->close();
  if (failure) {
    stop_threads(failure->what(), kStopSeconds);
  } else {
    stop_threads("", std::max(kStopSeconds, config_.timeouts.peer));
  }
  if (failure) operation_table_.journal().add(Record::kFailure, std::string(failure->what()));
  stop_recording();  // The last sample shows what was in flight.
  if (failure) launcher_.tell_failure(failure->what());
  launcher_.tell_left();
  // The error that the caller prints next should be the last line. But the destructor's caller
  // prints none, and may hold the GIL, which the log needs.
  if (!is_being_destroyed_) flush_log();
  fail_all_calls(failure.value_or(job_has_shut_down()));
  if (config_.deputy != nullptr) config_.deputy->leave(failure);
  outcome_.end(failure);
}

// A server that cannot record goes on serving.
void Node::record_for_ranks(const std::string& folder) {
  if (topology_ == nullptr || !self().is_server) throw Garbled();
  if (std::exchange(servers_recording_, folder) == folder) return;  // A successor says it again.
  recorder_.stop();
  try {
    if (!folder.empty() && recorder_.wait_written(kDiskTimeout / 10)) record(folder, 0, UINT64_MAX);
  } catch (const std::system_error& error) {
    log(Level::kWarning, self().name() + " cannot record: " + error.what());
  }
}

void Node::request_scheduler_time() {
  if (operation_table_.journal().state() == Journal::State::kClosed || now() < next_clock_reading_)
    return;
  next_clock_reading_ = now() + kClockSeconds;
  client_->send(Control::kClock, now());
}

void Node::on_scheduler_time(Reader& reader) {
  const auto asked_at = reader.get<double>();
  operation_table_.journal().add(Record::kClock, asked_at, reader.get<double>(), now());
  if (clock_readings_left_ == 0) return;
  --clock_readings_left_;
  client_->send(Control::kClock, now());
}

}  // namespace bps

#include "ps_core/control/scheduler/scheduler.h"

#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {

Scheduler::Scheduler(const JobConfig& config, const ControlAddress& address,
                     const Timeouts& timeouts, const std::string& problem)
    : membership_(config, address, timeouts),
      address_(membership_.channel().van->listen(address.address)) {
  if (!problem.empty()) {
    membership_.end(Failure(Cause::kConfig, "The scheduler cannot start: " + problem));
  }
  membership_.status_server().listen_for_own_user(timeouts.peer);
  thread_ = start_thread("bps-scheduler", [this] { run(); });
}

Scheduler::~Scheduler() { stop(); }

void Scheduler::stop() {
  stopping_ = true;
  membership_.channel().poller.wake();
  if (thread_.joinable()) thread_.join();
}

void Scheduler::run() {
  Channel& channel = membership_.channel();
  try {
    while (!stopping_ && !membership_.can_exit()) channel.poll(membership_.do_due_work());
  } catch (const std::exception& error) {
    membership_.end(system_failure("The scheduler", error));
    channel.van->progress();
  }
  channel.status_van.reset();
  channel.van.reset();
  if (!stopping_) flush_log();  // The caller of stop() may hold the GIL, which the log needs.
  outcome_.end(membership_.failure());
}

}  // namespace bps

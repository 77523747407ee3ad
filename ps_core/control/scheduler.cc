#include "ps_core/control/scheduler.h"

#include "ps_core/thread.h"

namespace bps {

Scheduler::Scheduler(const Terms& terms, const ControlAddress& address, const Timeouts& timeouts,
                     const std::string& problem)
    : membership_(terms, address, timeouts),
      address_(membership_.channel().van->listen(address.address)) {
  if (!problem.empty()) {
    membership_.end(Failure(Cause::kConfig, "The scheduler cannot start: " + problem));
  }
  membership_.status_desk().listen_for_own_user(timeouts.peer);
  thread_ = start_thread("bps-scheduler", [this] { run(); });
}

Scheduler::~Scheduler() {
  stopping_ = true;
  membership_.channel().poller.wake();
  thread_.join();
}

void Scheduler::run() {
  Channel& channel = membership_.channel();
  try {
    while (!stopping_ && !membership_.may_leave()) channel.turn(membership_.attend());
  } catch (const std::exception& error) {
    membership_.end(system_failure("The scheduler", error));
    channel.van->progress();
  }
  channel.side_van.reset();
  channel.van.reset();
  outcome_.end(membership_.failure());
}

}  // namespace bps

// Runs the job's membership on a thread of its own. It sees no tensor.
#pragma once

#include <atomic>
#include <thread>

#include "ps_core/control/membership.h"
#include "ps_core/control/outcome.h"

namespace bps {

class Scheduler {
 public:
  // With a `problem`, it runs only to tell the other roles of that.
  Scheduler(const Terms& terms, const ControlAddress& address, const Timeouts& timeouts,
            const std::string& problem);
  ~Scheduler();

  Outcome& outcome() { return outcome_; }
  const std::string& address() const { return address_; }  // With the port, if it chose one.

 private:
  void run();

  Membership membership_;
  std::string address_;
  Outcome outcome_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace bps

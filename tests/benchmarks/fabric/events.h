// The simulated clock, which replaces std::chrono::steady_clock in the whole program, and the
// events that are due on it. Times are in seconds.
#pragma once

#include <functional>

namespace bps::simulated {

double clock_time();
void at(double time, std::function<void()> event);
// Runs events until `is_done` holds. Throws if they run out before that.
void run_until(const std::function<bool()>& is_done);

// Something that runs only when an event has given it work, as a thread does.
class Sleeper {
 public:
  virtual ~Sleeper() = default;
  void wake();

  static Sleeper* running;  // Whoever makes a van or a rail is its owner.

 private:
  virtual void take_turn() = 0;

  bool is_awake_ = false;
};

}  // namespace bps::simulated

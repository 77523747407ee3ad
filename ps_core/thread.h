// Starting the core's threads, and the clock for their timeouts.
#pragma once

#include <cfenv>
#include <chrono>
#include <functional>
#include <thread>

namespace bps {

// Starts a thread that blocks all signals but faults, and has the default floating-point
// environment whatever its parent has set.
std::thread start_thread(const char* name, std::function<void()> body);

// The least time that a thread with a van gets to stop. After that it counts as stuck in the
// network's library, and the process exits.
constexpr double kStopSeconds = 10;

// Gives the calling thread the default floating-point environment, for as long as this object
// lives. A script may have chosen to flush denormals, which would change the bits of a sum.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatingPoint(const DefaultFloatingPoint&) = delete;
  DefaultFloatingPoint& operator=(const DefaultFloatingPoint&) = delete;
  ~DefaultFloatingPoint() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

inline double now() {  // Seconds.
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Returns the seconds since `start`, a reading of now(), less the time for which this thread was
// paused. Timeouts use this, because a pause of the process, as when a whole job is suspended, says
// nothing about its peers. A gap of over 1 s between two calls on a thread counts as a pause, so a
// thread that waits must call this more often.
double awake_since(double start);

}  // namespace bps

#include "tests/benchmarks/fabric/events.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <vector>

namespace bps::simulated {
namespace {

// A thread sees a completion this much later, together with all that have come meanwhile.
constexpr double kReactionSeconds = 2e-6;

struct Event {
  double time;
  uint64_t number;
  std::function<void()> run;

  bool operator<(const Event& other) const {
    return std::pair(time, number) > std::pair(other.time, other.number);
  }
};

double present = 1;  // The core takes a time of zero to mean never.
uint64_t events_so_far = 0;
std::vector<Event> due;  // A heap.

}  // namespace

Sleeper* Sleeper::running = nullptr;

double clock_time() { return present; }

void at(double time, std::function<void()> event) {
  due.push_back({time, events_so_far++, std::move(event)});
  std::push_heap(due.begin(), due.end());
}

void run_until(const std::function<bool()>& is_done) {
  while (!is_done()) {
    if (due.empty()) throw std::logic_error("the job stands still");
    std::pop_heap(due.begin(), due.end());
    const Event next = std::move(due.back());
    due.pop_back();
    present = next.time;
    next.run();
  }
}

void Sleeper::wake() {
  if (is_awake_) return;
  is_awake_ = true;
  at(present + kReactionSeconds, [this] {
    is_awake_ = false;
    running = this;
    take_turn();
  });
}

}  // namespace bps::simulated

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return time_point(nanoseconds(static_cast<int64_t>(bps::simulated::clock_time() * 1e9)));
}

#include "transports/rdma/waker.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

namespace bps::rdma {

using std::chrono::steady_clock;

Waker::RailWatcher::RailWatcher(Poller& poller, Rail& rail, int descriptor)
    : poller_(poller), rail_(rail), descriptor_(Fd::open_or_throw("watch " + rail.info.name, [&] {
        return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
      })) {
  poller.add(descriptor_, EPOLLIN, this);
}

Waker::Waker(Poller& poller, const Rails& rails)
    : timer_(Fd::open_or_throw("create a timer", [] {
        return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
      })) {
  poller.add_doorbell(timer_);
  for (const auto& rail : rails) {
    for (const int descriptor : rail->wake_descriptors()) {
      watchers_.emplace_back(poller, *rail, descriptor);
    }
  }
}

void Waker::wake_in(std::chrono::nanoseconds delay) {
  rings_at_ = steady_clock::now() + delay;
  constexpr int64_t kSecond = 1'000'000'000;
  const itimerspec once{{}, {delay.count() / kSecond, delay.count() % kSecond}};
  timerfd_settime(timer_.get(), 0, &once, nullptr);
}

void Waker::wake_within(std::chrono::nanoseconds delay) {
  if (rings_at_ <= steady_clock::now()) wake_in(delay);
}

void Waker::cancel() {
  if (rings_at_ > steady_clock::now()) wake_in({});  // Zero stops the timer.
}

}  // namespace bps::rdma

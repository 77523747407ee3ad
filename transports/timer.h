// A timer that calls back inside Poller::wait. The poller's thread owns it.
#pragma once

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <functional>

#include "transports/poller.h"

namespace bps {

class Timer final : Poller::Watcher {
 public:
  Timer(Poller& poller, std::function<void()> on_time)
      : poller_(poller), on_time_(std::move(on_time)), fd_(Fd::open_or_throw("create a timer", [] {
          return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
        })) {
    poller.add(fd_, EPOLLIN | EPOLLET, this);
  }
  ~Timer() override { poller_.remove(fd_); }

  // Asks for one call after `seconds`, unless a call is due already.
  void start(double seconds) {
    if (!is_running_) restart(seconds);
  }
  // The same, but in place of a call that is due. With zero seconds, no call comes.
  void restart(double seconds) {
    constexpr int64_t kSecond = 1'000'000'000;
    const auto nanoseconds = static_cast<int64_t>(seconds * kSecond);
    const itimerspec once{{}, {nanoseconds / kSecond, nanoseconds % kSecond}};
    timerfd_settime(fd_.get(), 0, &once, nullptr);
    is_running_ = nanoseconds != 0;
  }
  void cancel() {
    if (is_running_) restart(0);
  }

 private:
  void on_ready(uint32_t /*events*/) override {
    is_running_ = false;
    on_time_();
  }

  Poller& poller_;
  std::function<void()> on_time_;
  Fd fd_;
  bool is_running_ = false;
};

}  // namespace bps

// How a role's job went, for other threads to wait on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "ps_core/failure.h"

namespace bps {

class Outcome {
 public:
  void start() {
    const std::lock_guard lock(mutex_);
    started_ = true;
    changed_.notify_all();
  }
  void end(std::optional<Failure> failure) {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    failure_ = std::move(failure);
    changed_.notify_all();
  }

  // Both are false at the timeout, and throw the failure that ended the job.
  bool wait_started(std::chrono::milliseconds timeout) { return wait(started_, timeout); }
  bool wait_ended(std::chrono::milliseconds timeout) { return wait(ended_, timeout); }

 private:
  bool wait(const bool& reached, std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    const bool done = changed_.wait_for(lock, timeout, [&] { return reached || ended_; });
    if (failure_) throw Failure(*failure_);
    return done;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool started_ = false;
  bool ended_ = false;
  std::optional<Failure> failure_;
};

}  // namespace bps

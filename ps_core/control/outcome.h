// The stage that a role's job has reached, and its failure. The control thread or the scheduler's
// thread sets it, and any thread may read it or wait for it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "ps_core/failure.h"

namespace bps {

class Outcome {
 public:
  enum class Stage : uint8_t {
    kRegistering,
    kRunning,
    kRegrouping,  // This generation is over, but the job goes on.
    kEnded,
  };

  void reach(Stage stage, std::optional<Failure> failure = std::nullopt) {
    const std::lock_guard lock(mutex_);
    stage_ = stage;
    failure_ = std::move(failure);
    changed_.notify_all();
  }
  void end(std::optional<Failure> failure) { reach(Stage::kEnded, std::move(failure)); }

  Stage stage() {
    const std::lock_guard lock(mutex_);
    return stage_;
  }

  // Waits for `stage` or a later one, and returns false at the timeout. Throws the job's failure,
  // if it has one.
  bool wait(Stage stage, std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    const bool reached = changed_.wait_for(lock, timeout, [&] { return stage_ >= stage; });
    if (failure_) throw Failure(*failure_);
    return reached;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Stage stage_ = Stage::kRegistering;
  std::optional<Failure> failure_;
};

}  // namespace bps

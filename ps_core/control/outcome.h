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
  enum class Stage : uint8_t {
    kJoining,
    kRunning,
    kRecess,  // This generation is over, but the job goes on.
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

  // For this stage or a later one. False at the timeout. Throws the failure that ended the job.
  bool wait(Stage stage, std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    const bool reached = changed_.wait_for(lock, timeout, [&] { return stage_ >= stage; });
    if (failure_) throw Failure(*failure_);
    return reached;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Stage stage_ = Stage::kJoining;
  std::optional<Failure> failure_;
};

}  // namespace bps

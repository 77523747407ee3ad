#include "ps_core/binding/exit_guard.h"

#include <optional>
#include <string>

#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr std::chrono::milliseconds kTick{100};

std::optional<std::string> why_it_is_closed(Node& node) {
  try {
    node.operation_table().check_open();
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

}  // namespace

ExitGuard::ExitGuard(std::shared_ptr<Node> node, double grace_seconds)
    : node_(std::move(node)),
      grace_(grace_seconds),
      thread_(start_thread("bps-exit-guard", [this] { run(); })) {}

ExitGuard::~ExitGuard() {
  {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
  }
  stopping_.notify_all();
  thread_.join();
}

void ExitGuard::hold(uint64_t key) {
  const std::lock_guard lock(mutex_);
  holds_.insert(key);
}

void ExitGuard::release(uint64_t key) {
  const std::lock_guard lock(mutex_);
  holds_.erase(key);
}

bool ExitGuard::is_stopped_within(std::chrono::duration<double> time) {
  std::unique_lock lock(mutex_);
  return stopping_.wait_for(lock, time, [this] { return is_stopped_; });
}

void ExitGuard::run() {
  std::optional<std::string> cause;
  while (!cause) {
    if (is_stopped_within(kTick)) return;
    cause = why_it_is_closed(*node_);
  }
  if (is_stopped_within(grace_)) return;
  const std::lock_guard lock(mutex_);
  if (holds_.empty()) return;
  set_log_sink(nullptr);  // It would need the GIL.
  exit_with_error(
      *cause +
      " This rank exits at once, because its script counts on a result that its GPU lacks.");
}

}  // namespace bps

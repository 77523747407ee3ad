#include "ps_core/data/ledger.h"

#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {

std::shared_ptr<Operation> Ledger::open(Request request) {
  auto operation = std::make_shared<Operation>(std::move(request));
  operation->submitted_at = now();
  const std::lock_guard lock(mutex_);
  if (refusal_) throw Failure(*refusal_);
  if (is_collective(operation->signature.kind)) {
    if (!names_.emplace(operation->name, operation).second) {
      throw Failure(Cause::kUsage, quoted(operation->name) +
                                       " is already in flight. Call synchronize() on its handle "
                                       "first, or use another name.");
    }
    ++collectives_;
    last_name_ = operation->name;
  } else {
    operation->matched = true;
  }
  operation->sequence = next_sequence_++;
  pending_.emplace_hint(pending_.end(), operation->sequence, operation);
  return operation;
}

void Ledger::complete(Operation& operation, std::optional<Failure> failure) {
  std::unique_lock lock(mutex_);
  operation.failure = std::move(failure);
  operation.done = true;
  const bool awaited = operation.awaited;
  if (is_collective(operation.signature.kind)) names_.erase(operation.name);
  pending_.erase(operation.sequence);
  lock.unlock();
  if (awaited) completed_.notify_all();
}

bool Ledger::wait_done(Operation& operation, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (operation.done || timeout.count() == 0) return operation.done;
  operation.awaited = true;
  return completed_.wait_for(lock, timeout, [&] { return operation.done.load(); });
}

uint64_t Ledger::close() {
  const std::lock_guard lock(mutex_);
  if (!refusal_) refusal_.emplace(Cause::kUsage, "This rank has shut down.");
  return collectives_;
}

void Ledger::close(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  refusal_ = failure;
  for (const auto& [sequence, operation] : pending_) {
    operation->failure.emplace(
        failure.cause(),
        std::string(failure.what()) + " This rank was exchanging " + quoted(operation->name) + ".");
    operation->done = true;
  }
  names_.clear();
  pending_.clear();
  completed_.notify_all();
}

std::shared_ptr<Operation> Ledger::in_flight(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto found = names_.find(name);
  return found != names_.end() ? found->second : nullptr;
}

std::string Ledger::last_submitted() {
  const std::lock_guard lock(mutex_);
  return last_name_;
}

std::shared_ptr<Operation> Ledger::oldest_unmatched() {
  const std::lock_guard lock(mutex_);
  for (const auto& [sequence, operation] : pending_) {
    if (!operation->matched) return operation;
  }
  return nullptr;
}

}  // namespace bps

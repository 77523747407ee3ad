#include "ps_core/data/ledger.h"

#include "ps_core/data/offer.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

// Ranks make different numbers of calls before a join(), so it brings all to the next multiple.
constexpr uint64_t kCallsOfAJoin = uint64_t{1} << 40;
constexpr double kLastingWaitSeconds = 0.1;

}  // namespace

void Ledger::open(const Operations& operations) {
  const double time = now();
  const std::lock_guard lock(mutex_);
  if (refusal_) throw Failure(*refusal_);
  claim_names(operations);
  for (const auto& operation : operations) {
    operation->submitted_at = last_time_ = time;
    operation->sequence = next_sequence_++;
    const uint64_t name_hash = hash_of(operation->group->key(), operation->name);
    activity_.on_submitted(*operation, name_hash, pending_.empty());
    pending_.emplace_hint(pending_.end(), operation->sequence, operation);
    if (is_collective(operation->signature.kind)) {
      count(*operation, name_hash);
    } else {
      operation->matched = true;
    }
  }
}

void Ledger::claim_names(const Operations& operations) {
  for (size_t i = 0; i < operations.size(); ++i) {
    if (!is_collective(operations[i]->signature.kind)) continue;
    if (names_.emplace(key_of(*operations[i]), operations[i]).second) continue;
    for (size_t claimed = 0; claimed < i; ++claimed) names_.erase(key_of(*operations[claimed]));
    throw Failure(Cause::kUsage, quoted(operations[i]->name) +
                                     " is already in flight. Call synchronize() on its handle "
                                     "first, or use another name.");
  }
}

uint64_t& Ledger::calls_of(uint64_t group, uint64_t name_hash) {
  auto& calls = calls_[group];
  return calls[name_hash % calls.size()];
}

void Ledger::count(const Operation& operation, uint64_t name_hash) {
  const uint64_t group = operation.group->key();
  if (operation.signature.kind == Kind::kJoin) {
    for (uint64_t& calls : calls_[group]) calls += kCallsOfAJoin - calls % kCallsOfAJoin;
  } else {
    ++calls_of(group, name_hash);
  }
  last_name_ = operation.name;
}

void Ledger::give_notice(const Operation& operation, int64_t piece) {
  if (operation.ticket == 0) return;
  notices_.emplace_back(operation.ticket, piece);
  noticed_.notify_one();
}

void Ledger::follow(Operation& operation, uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  operation.ticket = ticket;
  if (!operation.patient) activity_.on_needed(operation);
  if (operation.done) give_notice(operation, kEnded);
}

void Ledger::await_elsewhere(Operation& operation) {
  if (operation.patient || operation.awaited_since != 0) return;
  const std::lock_guard lock(mutex_);
  operation.awaited_since = now();
  activity_.on_needed(operation);
}

void Ledger::announce_step() {
  const std::lock_guard lock(mutex_);
  activity_.announce_step();
}

void Ledger::note_plan(Operation& operation, uint64_t plan) {
  const std::lock_guard lock(mutex_);
  activity_.on_planned(operation, plan);
}

void Ledger::fill(Operation& operation, size_t offset, size_t size) {
  progress_.fetch_add(1, std::memory_order_relaxed);
  while (size != 0 && !operation.unfilled.empty()) {
    const size_t piece = offset / operation.piece_bytes;
    const size_t filled = std::min(size, (piece + 1) * operation.piece_bytes - offset);
    if (operation.unfilled[piece].fetch_sub(filled) == filled) {
      const std::lock_guard lock(mutex_);
      give_notice(operation, static_cast<int64_t>(piece));
    }
    offset += filled;
    size -= filled;
  }
}

void Ledger::complete(Operation& operation, std::optional<Failure> failure) {
  std::unique_lock lock(mutex_);
  operation.failure = std::move(failure);
  activity_.on_ended(operation);
  operation.done = true;
  progress_.fetch_add(1, std::memory_order_relaxed);
  give_notice(operation, kEnded);
  const bool awaited = operation.awaited_since != 0;
  if (is_collective(operation.signature.kind)) names_.erase(key_of(operation));
  pending_.erase(operation.sequence);
  lock.unlock();
  if (awaited) completed_.notify_all();
}

void Ledger::complete_withdrawn(Operation& operation) {
  {
    const std::lock_guard lock(mutex_);
    operation.withdrawn = true;
    const uint64_t group = operation.group->key();
    --calls_of(group, hash_of(group, operation.name));
  }
  complete(operation, Failure(Cause::kUsage, quoted(operation.name) + " was withdrawn."));
}

bool Ledger::wait_done(Operation& operation, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (operation.done || timeout.count() == 0) return operation.done;
  if (operation.awaited_since == 0) operation.awaited_since = now();
  activity_.on_needed(operation);
  return completed_.wait_for(lock, timeout, [&] { return operation.done.load(); });
}

bool Ledger::wait_for_notices(std::vector<Notice>& notices, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  noticed_.wait_for(lock, timeout, [&] { return !notices_.empty() || ended_; });
  notices = std::exchange(notices_, {});
  return !notices.empty() || !ended_;
}

void Ledger::close() {
  const std::lock_guard lock(mutex_);
  if (!refusal_) refusal_.emplace(Cause::kUsage, "This rank has shut down.");
}

void Ledger::close(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  refusal_ = failure;
  ended_ = true;
  for (const auto& [sequence, operation] : pending_) {
    operation->failure.emplace(
        failure.cause(),
        std::string(failure.what()) + " This rank was exchanging " + quoted(operation->name) + ".");
    operation->done = true;
    give_notice(*operation, kEnded);
  }
  names_.clear();
  pending_.clear();
  completed_.notify_all();
  noticed_.notify_all();
}

std::shared_ptr<Operation> Ledger::in_flight(uint64_t group, const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto found = names_.find({group, name});
  return found != names_.end() ? found->second : nullptr;
}

Testimony Ledger::testify(uint64_t group, const std::string& name) {
  const double time = now();
  const std::lock_guard lock(mutex_);
  Testimony testimony;
  testimony.calls = calls_of(group, hash_of(group, name));
  testimony.idle = time - last_time_;
  testimony.last_submitted = last_name_;
  for (const auto& [sequence, operation] : pending_) {
    if (is_collective(operation->signature.kind) && key_of(*operation) == Key{group, name}) {
      testimony.submitted = true;
      testimony.matched = operation->matched;
    } else if (operation->signature.kind == Kind::kJoin && group == Group::kWholeJob) {
      testimony.joined = true;
    } else if (!operation->matched && operation->awaited_since != 0 &&
               time - operation->awaited_since > kLastingWaitSeconds) {
      testimony.waiting_for = operation->name;
    }
  }
  return testimony;
}

Sample Ledger::sample() {
  const std::lock_guard lock(mutex_);
  Sample sample;
  sample.time = now();
  sample.last_submission = last_time_;
  sample.pending_count = pending_.size();
  bool needs_others = false;
  for (const auto& [sequence, operation] : pending_) {
    needs_others |= operation->progress.is_needed && !operation->matched;
    if (sample.pending.size() < kMostPendingShown) {
      const Group& group = *operation->group;
      const bool is_listed = group.key() != Group::kWholeJob && group.size() <= kMostRanksShown;
      sample.pending.push_back({operation->submitted_at, operation->bytes, operation->matched,
                                operation->name,
                                is_listed ? group.ranks() : std::vector<int32_t>()});
    } else if (needs_others) {
      break;
    }
  }
  sample.totals = activity_.totals(sample.time, needs_others);
  return sample;
}

std::shared_ptr<Operation> Ledger::oldest_unmatched(bool must_be_awaited, double before) {
  const std::lock_guard lock(mutex_);
  for (const auto& [sequence, operation] : pending_) {
    if (operation->submitted_at >= before) break;
    const bool counts = operation->awaited_since != 0 || !(must_be_awaited || operation->patient);
    if (!operation->matched && counts) return operation;
  }
  return nullptr;
}

std::shared_ptr<Operation> Ledger::oldest_matched() {
  const std::lock_guard lock(mutex_);
  for (const auto& [sequence, operation] : pending_) {
    if (operation->matched) return operation;
  }
  return nullptr;
}

}  // namespace bps

#include "ps_core/control/client/stall_watch.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr double kFirstCheckSeconds = 0.15;

Stall stall_of(const Operation& operation, double waited, StallKind kind) {
  const Group& group = *operation.group;
  return {group.key(),    group.key() == Group::kWholeJob ? std::vector<int32_t>() : group.ranks(),
          operation.name, waited,
          kind,           0,
          operation.label};
}

}  // namespace

std::optional<Stall> StallWatch::check() {
  const double time = now();
  check_progress();
  if (auto stall = check_limits(time)) return stall;
  const auto needed = peer_finished_ ? operation_table_.oldest_unmatched(true, time) : nullptr;
  if (needed == nullptr) return std::nullopt;
  auto stall = report_if_due(*needed, StallKind::kFinishedRankCheck, last_finished_rank_check_);
  // The scheduler compares this with its timeout.
  if (stall) stall->waited = awake_since(needed->submitted_at);
  return stall;
}

void StallWatch::check_progress() {
  const uint64_t progress = operation_table_.progress();
  const bool has_moved = std::exchange(progress_, progress) != progress;
  const auto oldest = has_moved ? nullptr : operation_table_.oldest_matched();
  if (oldest == nullptr) last_progress_ = now();
  const double standstill = awake_since(last_progress_);
  // Wait well past the peer timeout: a lost role gives a better message, and the job survives a
  // lost server.
  if (oldest == nullptr || limits_.stall == 0 ||
      standstill <= std::max(limits_.stall, 3 * limits_.peer))
    return;
  throw Failure(Cause::kStall, "Every rank has submitted " + quoted(oldest->shown_name()) +
                                   ", but rank " + std::to_string(oldest->rank) +
                                   " has had no result for " + seconds_text(standstill) +
                                   " (BYTEPS_STALL_TIMEOUT). Check for a GPU that hangs.");
}

std::optional<Stall> StallWatch::check_limits(double time) {
  const auto [lower, higher] = std::minmax(limits_.stall, limits_.stall_warning);
  if (higher == 0) return std::nullopt;
  const auto oldest = operation_table_.oldest_unmatched(false, time - (lower > 0 ? lower : higher));
  if (oldest == nullptr) return std::nullopt;
  if (std::exchange(stalled_sequence_, oldest->sequence) != oldest->sequence) next_warning_ = 0;
  const double waited = awake_since(oldest->stalls_only_if_awaited ? oldest->awaited_since.load()
                                                                   : oldest->submitted_at);
  const bool fatal = limits_.stall > 0 && waited > limits_.stall && waited > oldest->stall_limit;
  const bool overdue = limits_.stall_warning > 0 && waited > limits_.stall_warning;
  if (fatal ? time < next_alarm_ : !overdue || waited < next_warning_) return std::nullopt;
  next_warning_ = 2 * waited;
  if (fatal) next_alarm_ = time + 1;
  Stall stall = stall_of(*oldest, waited, fatal ? StallKind::kFatal : StallKind::kWarning);
  // A join() is meant to last for as long as the others go on training.
  if (oldest->signature.kind == Kind::kJoin) {
    stall.idle_threshold = fatal ? limits_.stall : limits_.stall_warning;
  }
  return stall;
}

std::optional<Stall> StallWatch::check_deadlock(const Operation& operation) {
  if (operation.matched) return std::nullopt;
  return report_if_due(operation, StallKind::kDeadlockCheck, last_deadlock_check_);
}

// The first report comes after kFirstCheckSeconds. Later ones are min(waited / 2, 1 s) apart.
std::optional<Stall> StallWatch::report_if_due(const Operation& operation, StallKind kind,
                                               std::atomic<double>& last_time) {
  const double time = now();
  const double waited = time - operation.submitted_at;
  if (waited < kFirstCheckSeconds || time - last_time < std::min(waited / 2, 1.0)) {
    return std::nullopt;
  }
  last_time = time;
  return stall_of(operation, waited, kind);
}

}  // namespace bps

#include "ps_core/control/stall_watch.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr double kFirstQuestionSeconds = 0.15;

Stall stall_of(const Operation& operation, double waited, Concern concern) {
  const Group& group = *operation.group;
  return {group.key(), group.key() == Group::kWholeJob ? std::vector<int32_t>() : group.ranks(),
          operation.name, waited, concern};
}

}  // namespace

std::optional<Stall> StallWatch::check() {
  const double time = now();
  check_progress(time);
  if (auto stall = check_limits(time)) return stall;
  const auto needed = peer_finished_ ? ledger_.oldest_unmatched(true, time) : nullptr;
  return needed ? ask_now_and_then(*needed, Concern::kNone, last_question_) : std::nullopt;
}

void StallWatch::check_progress(double time) {
  // If this process was stopped itself, that time does not count.
  standstill_ += std::min(time - std::exchange(last_check_, time), 1.0);
  const uint64_t progress = ledger_.progress();
  const bool has_moved = std::exchange(progress_, progress) != progress;
  const auto oldest = has_moved ? nullptr : ledger_.oldest_matched();
  if (oldest == nullptr) standstill_ = 0;
  // A lost role has a better message, and a lost server is no reason to stop.
  if (limits_.stall == 0 || standstill_ <= std::max(limits_.stall, 3 * limits_.peer)) return;
  throw Failure(Cause::kStall, "Every rank has submitted " + quoted(oldest->name) + ", but rank " +
                                   std::to_string(oldest->rank) + " has had no result for " +
                                   seconds_text(standstill_) +
                                   " (BYTEPS_STALL_TIMEOUT). Check for a GPU that hangs.");
}

std::optional<Stall> StallWatch::check_limits(double time) {
  const auto [lower, higher] = std::minmax(limits_.stall, limits_.stall_warning);
  if (higher == 0) return std::nullopt;
  const auto oldest = ledger_.oldest_unmatched(false, time - (lower > 0 ? lower : higher));
  if (oldest == nullptr) return std::nullopt;
  if (std::exchange(stalled_sequence_, oldest->sequence) != oldest->sequence) next_warning_ = 0;
  const double waited =
      time - (oldest->patient ? oldest->awaited_since.load() : oldest->submitted_at);
  const bool fatal = limits_.stall > 0 && waited > limits_.stall;
  const bool overdue = limits_.stall_warning > 0 && waited > limits_.stall_warning;
  if (fatal ? time < next_alarm_ : !overdue || time < next_warning_) return std::nullopt;
  next_warning_ = time + waited;
  if (fatal) next_alarm_ = time + 1;
  Stall stall = stall_of(*oldest, waited, fatal ? Concern::kFatal : Concern::kWarning);
  // A join() is meant to last for as long as the others go on training.
  if (oldest->signature.kind == Kind::kJoin) {
    stall.patience = fatal ? limits_.stall : limits_.stall_warning;
  }
  return stall;
}

std::optional<Stall> StallWatch::check_crossing(const Operation& operation) {
  if (operation.matched) return std::nullopt;
  return ask_now_and_then(operation, Concern::kCrossing, last_crossing_);
}

std::optional<Stall> StallWatch::ask_now_and_then(const Operation& operation, Concern concern,
                                                  std::atomic<double>& last_time) {
  const double time = now();
  const double waited = time - operation.submitted_at;
  if (waited < kFirstQuestionSeconds || time - last_time < std::min(waited / 2, 1.0)) {
    return std::nullopt;
  }
  last_time = time;
  return stall_of(operation, waited, concern);
}

}  // namespace bps

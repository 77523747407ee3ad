#include "ps_core/control/stall_watch.h"

#include <algorithm>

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
  const auto oldest = ledger_.oldest_unmatched();
  if (oldest == nullptr) return std::nullopt;
  if (std::exchange(stalled_sequence_, oldest->sequence) != oldest->sequence) next_warning_ = 0;
  const double time = now();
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

std::optional<Stall> StallWatch::check_awaited(const Operation& operation, bool would_yield) {
  if (operation.matched || !(would_yield || peer_finished_)) return std::nullopt;
  const double time = now();
  const double waited = time - operation.submitted_at;
  if (waited < kFirstQuestionSeconds || time - last_question_ < std::min(waited / 2, 1.0)) {
    return std::nullopt;
  }
  last_question_ = time;
  return stall_of(operation, waited, would_yield ? Concern::kCrossing : Concern::kNone);
}

}  // namespace bps

#include "ps_core/control/scheduler/stall_inquiry.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

std::string activity_in(const OperationStatus& status) {
  if (!status.waiting_for.empty()) return " is waiting for " + quoted(status.waiting_for);
  if (status.last_submitted.empty()) return " has submitted nothing yet";
  return " last submitted " + quoted(status.last_submitted);
}

}  // namespace

StallInquiry::StallInquiry(Stall stall, size_t ranks, double timeout)
    : stall_(std::move(stall)),
      ranks_(stall_.ranks.empty() ? ranks : stall_.ranks.size()),
      timeout_(timeout) {
  std::sort(stall_.ranks.begin(), stall_.ranks.end());
}

bool StallInquiry::involves(const Member& member) const {
  const std::vector<int32_t>& ranks = stall_.ranks;
  return !member.is_server &&
         (ranks.empty() || std::binary_search(ranks.begin(), ranks.end(), member.rank));
}

void StallInquiry::record(const Member& member, std::optional<double> finished_at,
                          const OperationStatus& status) {
  ++replies_;
  matched_ |= status.matched;
  if (status.submitted) {
    if (finished_at || status.calls < calls_of_waiting_) return;
    waiting_rank_ = member.name();
    calls_of_waiting_ = status.calls;
    return;
  }
  if (status.joined) return;
  if (finished_at) finished_for_ = std::max(finished_for_, awake_since(*finished_at));
  if (finished_at && (finished_rank_.empty() || status.calls < calls_of_finished_)) {
    finished_rank_ = member.name();
    calls_of_finished_ = status.calls;
  }
  blocked_ |= !status.waiting_for.empty();
  at_work_ |= status.idle < stall_.idle_threshold;
  missing_[member.rank] = member.name() + activity_in(status);
}

// A finished rank that lacks the tensor may have completed it, while the other ranks' results are
// still on their way. That is ruled out if the finished rank has made fewer calls than a waiting
// one, or if the wait has gone on for the timeout since that rank finished.
bool StallInquiry::needs_finished_rank() const {
  return !finished_rank_.empty() && (calls_of_finished_ < calls_of_waiting_ ||
                                     std::min(stall_.waited, finished_for_) >= timeout_);
}

bool StallInquiry::waits_for(const Member& member) const {
  return !member.is_server && missing_.count(member.rank) != 0;
}

std::string StallInquiry::report() const {
  if (needs_finished_rank()) {
    return finished_rank_ + " has finished, but " + waiting_rank_ + " still needs it for " +
           quoted(stall_.shown_name()) +
           ". Every rank must make the same calls. If some run out of data first, let all of "
           "them call join() at the end.";
  }
  std::vector<std::string> lines;
  lines.reserve(missing_.size());
  for (const auto& [rank, line] : missing_) lines.push_back(line);
  return quoted(stall_.shown_name()) + " has waited " + seconds_text(stall_.waited) + " for " +
         std::to_string(missing_.size()) + " of " + std::to_string(ranks_) +
         " ranks to submit it: " + listed(lines) + ". Every rank must make the same calls.";
}

}  // namespace bps

#include "ps_core/control/stall_inquiry.h"

#include <algorithm>

#include "ps_core/text.h"

namespace bps {
namespace {

std::string activity_in(const Testimony& testimony) {
  if (!testimony.waiting_for.empty()) return " is waiting for " + quoted(testimony.waiting_for);
  if (testimony.last_submitted.empty()) return " has submitted nothing yet";
  return " last submitted " + quoted(testimony.last_submitted);
}

}  // namespace

StallInquiry::StallInquiry(Stall stall, size_t ranks, double timeout)
    : stall_(std::move(stall)),
      ranks_(stall_.ranks.empty() ? ranks : stall_.ranks.size()),
      timeout_(timeout) {
  std::sort(stall_.ranks.begin(), stall_.ranks.end());
}

bool StallInquiry::concerns(const Member& member) const {
  const std::vector<int32_t>& ranks = stall_.ranks;
  return !member.is_server &&
         (ranks.empty() || std::binary_search(ranks.begin(), ranks.end(), member.rank));
}

void StallInquiry::record(const Member& member, bool finished, const Testimony& testimony) {
  ++replies_;
  matched_ |= testimony.matched;
  if (testimony.submitted) {
    if (finished || testimony.calls < calls_of_waiting_) return;
    waiting_rank_ = member.name();
    calls_of_waiting_ = testimony.calls;
    return;
  }
  if (testimony.joined) return;
  if (finished && (finished_rank_.empty() || testimony.calls < calls_of_finished_)) {
    finished_rank_ = member.name();
    calls_of_finished_ = testimony.calls;
  }
  blocked_ |= !testimony.waiting_for.empty();
  at_work_ |= testimony.idle < stall_.patience;
  missing_[member.rank] = member.name() + activity_in(testimony);
}

// The finished rank may have had its result while the others' is on its way. That is ruled out if
// it has made fewer calls, or once that result would have been lost anyway.
bool StallInquiry::hopeless() const {
  return !finished_rank_.empty() &&
         (calls_of_finished_ < calls_of_waiting_ || stall_.waited >= timeout_);
}

std::string StallInquiry::report() const {
  if (hopeless()) {
    return finished_rank_ + " has finished, but " + waiting_rank_ + " still needs it for " +
           quoted(stall_.tensor) +
           ". Every rank must make the same calls. If some run out of data first, let all of "
           "them call join() at the end.";
  }
  std::vector<std::string> lines;
  lines.reserve(missing_.size());
  for (const auto& [rank, line] : missing_) lines.push_back(line);
  return quoted(stall_.tensor) + " has waited " + seconds_text(stall_.waited) + " for " +
         std::to_string(missing_.size()) + " of " + std::to_string(ranks_) +
         " ranks to submit it: " + listed(lines) + ". Every rank must make the same calls.";
}

}  // namespace bps

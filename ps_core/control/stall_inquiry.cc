#include "ps_core/control/stall_inquiry.h"

#include "ps_core/text.h"

namespace bps {

void StallInquiry::record(const Member& member, bool finished, const StallReply& reply) {
  ++replies_;
  matched_ |= reply.matched;
  if (reply.submitted) {
    if (!finished) waiting_rank_ = member.name();
    return;
  }
  if (finished) finished_rank_ = member.name();
  const std::string& last = reply.last_submitted;
  missing_[member.rank] = member.name() + (last.empty() ? " has submitted nothing yet"
                                                        : " last submitted " + quoted(last));
}

std::string StallInquiry::report() const {
  if (hopeless()) {
    return finished_rank_ + " has finished, but " + waiting_rank_ + " still needs it for " +
           quoted(tensor_) + ". Every rank must make the same calls.";
  }
  std::vector<std::string> lines;
  lines.reserve(missing_.size());
  for (const auto& [rank, line] : missing_) lines.push_back(line);
  return quoted(tensor_) + " has waited " + seconds_text(waited_) + " for " +
         std::to_string(missing_.size()) + " of " + std::to_string(ranks_) +
         " ranks to submit it: " + listed(lines) + ". Every rank must make the same calls.";
}

}  // namespace bps

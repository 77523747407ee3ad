#include "ps_core/control/stall_inquiry.h"

#include "ps_core/text.h"

namespace bps {

void StallInquiry::record(const Member& member, bool submitted, const std::string& last_submitted) {
  ++replies_;
  if (submitted) return;
  missing_[member.rank] =
      member.name() + (last_submitted.empty() ? " has submitted nothing yet"
                                              : " last submitted " + quoted(last_submitted));
}

std::optional<std::string> StallInquiry::report() const {
  if (missing_.empty() || missing_.size() == ranks_) return std::nullopt;
  std::vector<std::string> lines;
  lines.reserve(missing_.size());
  for (const auto& [rank, line] : missing_) lines.push_back(line);
  return quoted(tensor_) + " has waited " + seconds_text(waited_) + " for " +
         std::to_string(missing_.size()) + " of " + std::to_string(ranks_) +
         " ranks to submit it: " + listed(lines) + ". Every rank must make the same calls.";
}

}  // namespace bps

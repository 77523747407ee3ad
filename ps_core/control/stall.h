// A rank's report to the scheduler that it has waited long for other ranks to submit a tensor.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

// Why a rank reports. For every kind but kDeadlockCheck, the job also fails if one of the missing
// ranks has finished.
enum class StallKind : uint8_t {
  kFinishedRankCheck,  // Some rank has finished. Is it one that this operation needs?
  kWarning,            // The wait has passed BYTEPS_STALL_WARNING.
  kFatal,              // The wait has passed BYTEPS_STALL_TIMEOUT.
  kDeadlockCheck,      // The waiting ranks would withdraw if a missing one is blocked elsewhere.
};

struct Stall {
  uint64_t group = 0;
  std::vector<int32_t> ranks;  // The group's ranks. Empty for the whole job.
  std::string tensor;
  double waited = 0;  // Seconds.
  StallKind kind = StallKind::kFinishedRankCheck;
  // The wait is no stall while a missing rank has submitted anything within this many seconds.
  double idle_threshold = 0;
  std::string label;  // The operation's, if it has one.

  const std::string& shown_name() const { return label.empty() ? tensor : label; }

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.group, self.ranks, self.tensor, self.waited, self.kind,
                    self.idle_threshold, self.label);
  }
};

}  // namespace bps

// The first message that a rank or a server sends to the scheduler.
#pragma once

#include <optional>

#include "ps_core/member.h"

namespace bps {

struct Registration {
  JobConfig job;
  Member member;
  double timeout = 0;  // For how many seconds this member may be silent.
  // Why this member cannot take part, if so. It then registers only to report that.
  std::string problem;
  // Set after resume(). The numbers of workers and servers in `job` are then those of the next
  // generation.
  bool resumes = false;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.job, self.member, self.timeout, self.problem, self.resumes);
  }

  // Throws a Failure that gives `problem`, or names the variable that differs from `expected`.
  // Throws Garbled for values that no member would send.
  void check(const JobConfig& expected) const;
  // Does the same for the numbers of workers and servers, which check() leaves out.
  void check_counts(const JobConfig& expected) const;
};

// How far a member has come in its job. It follows each Registration, and a successor rebuilds the
// lost scheduler's state from those of all members.
struct Standing {
  // The stage of this line to the scheduler. A process has a new line for each generation.
  enum Stage : uint8_t {
    kWaiting,
    kConnecting,  // It has its roster.
    kRunning,
    kAway,  // It has been told that its generation has ended.
  };
  Stage stage = kWaiting;
  std::string regrouping_cause = {};
  // The scheduler that this line has lost, if any, as JobRecord names it.
  std::optional<std::string> lost_scheduler = {};
  uint32_t dial = 0;  // Counts this line's links. It has given up all earlier ones.
  // The rest is from the process's JobRecord.
  uint64_t roster = 0;
  uint32_t news = 0;
  bool has_held = false;
  bool is_keeper = false;            // It has had a whole roster, and so needs all later ones.
  bool roster_has_receiver = false;  // Whether the deputy that gets this is in that roster.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.stage, self.regrouping_cause, self.lost_scheduler, self.dial, self.roster,
                    self.news, self.has_held, self.is_keeper, self.roster_has_receiver);
  }
};

}  // namespace bps

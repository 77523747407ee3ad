// The first message that a rank or a server sends to the scheduler.
#pragma once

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

}  // namespace bps

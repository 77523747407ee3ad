// What a process sends to join a job.
#pragma once

#include "ps_core/member.h"

namespace bps {

struct Application {
  Terms terms;
  Member member;
  double timeout = 0;    // How long it may be silent.
  std::string problem;   // Why it cannot take part, if so. It then joins only to say that.
  bool resumes = false;  // Its numbers of workers and servers are those of the next generation.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.terms, self.member, self.timeout, self.problem, self.resumes);
  }

  // Throws a Failure with its problem or the variable at fault, or Garbled. The numbers of workers
  // and servers are left to check_counts.
  void check(const Terms& job) const;
  void check_counts(const Terms& job) const;
};

}  // namespace bps

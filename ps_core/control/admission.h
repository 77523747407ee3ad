// Who belongs to the job: checks each arrival against the terms, and hands out the ranks.
#pragma once

#include <vector>

#include "ps_core/member.h"

namespace bps {

class Admission {
 public:
  explicit Admission(Terms terms) : terms_(std::move(terms)) {}

  // Keeps the pointer. Throws a Failure that names the variable at fault, or gives the
  // member's own `problem`.
  void admit(const Terms& terms, Member& member, const std::string& problem);
  bool complete() const;
  std::string missing() const;
  // Once complete: sets every member's id and rank.
  void assign_ranks();

 private:
  using Worker = std::vector<Member*>;  // Its ranks, by local rank. Null until they come.

  void check_terms(const Terms& terms, const Member& member) const;
  Worker& worker_of(const Member& member);
  void assign_worker_ids();

  Terms terms_;
  std::vector<Worker> workers_;
  std::vector<Member*> servers_;
};

}  // namespace bps

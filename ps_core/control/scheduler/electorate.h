// Decides whether the ranks that a scheduler can reach may go on without the others. Of two parts
// of a job that are cut off from each other, it allows one at most. The scheduler's thread owns it.
//
// The ranks of the last generation that started have one vote each. A part needs more than half of
// the votes, or exactly half if it has the scheduler that ran that generation. A rank that is known
// to have left the job is not counted at all.
#pragma once

#include <algorithm>
#include <set>

#include "ps_core/member.h"

namespace bps {

class Electorate {
 public:
  using Processes = std::set<std::string>;

  // Call this when a generation starts under this scheduler.
  void begin(const std::vector<Member>& members) {
    *this = Electorate();
    inherit(members);
    wins_ties_ = true;
  }
  // A successor may not know which of several generations was the last to start. It then needs the
  // votes of each.
  void inherit(const std::vector<Member>& members) {
    Processes& ranks = rolls_.emplace_back();
    for (const Member& member : members) {
      if (!member.is_server) ranks.insert(member.process);
    }
  }
  // Stops counting a rank that has left for good, and has not voted elsewhere.
  void strike_off(const std::string& process) {
    for (Processes& ranks : rolls_) ranks.erase(process);
  }
  // The rank has been in a generation that this scheduler does not know, so its vote may be spent.
  void disqualify(const std::string& process) { disqualified_.insert(process); }

  // Returns "" if the ranks that are `present` may go on, and else a sentence that says why not.
  std::string objection_to(const Processes& present) const {
    for (const Processes& ranks : rolls_) {
      const auto votes =
          static_cast<size_t>(std::count_if(ranks.begin(), ranks.end(), [&](auto& rank) {
            return present.count(rank) != 0 && disqualified_.count(rank) == 0;
          }));
      if (votes == ranks.size() || 2 * votes + (wins_ties_ ? 1 : 0) > ranks.size()) continue;
      return "Only " + std::to_string(votes) + " of " + std::to_string(ranks.size()) +
             " ranks can be reached from here. The others may be going on by themselves, so this "
             "part of the job stops.";
    }
    return "";
  }

 private:
  std::vector<Processes> rolls_;  // The voters of each generation that counts.
  Processes disqualified_;
  bool wins_ties_ = false;
};

}  // namespace bps

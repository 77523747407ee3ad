// The accepted connections that have yet to prove the job's key. The van's thread owns it.
//
// Such connections must not use up the descriptors. All lobbies of a process share one limit on
// them, and close the oldest to keep it, but each lobby may always have a few.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "transports/van.h"

namespace bps::tcp {

class Lobby {
 public:
  using Ticket = uint64_t;  // 0 is none.

  // The link must call leave() when it has proved the key, or is closed.
  Ticket enter(Link& link) {
    if (all_waiting++ >= limit_ && waiting_.size() >= kOwnAllowance) {
      waiting_.begin()->second->close();
    }
    return waiting_.emplace(++arrivals_, &link).first->first;
  }
  // Moves the link behind all that have sent no greeting, so that those are closed first.
  void note_greeting(Ticket& ticket) {
    auto entry = waiting_.extract(ticket);
    if (entry.empty()) return;
    entry.key() = ticket |= kHasGreeted;
    waiting_.insert(std::move(entry));
  }
  void leave(Ticket& ticket) { all_waiting -= waiting_.erase(std::exchange(ticket, 0)); }

 private:
  static constexpr size_t kOwnAllowance = 8;
  static constexpr Ticket kHasGreeted = Ticket{1} << 63;
  static inline std::atomic<size_t> all_waiting{0};

  static size_t quarter_of_the_descriptors() {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    return std::max<size_t>(limit.rlim_cur / 4, 16);
  }

  size_t limit_ = quarter_of_the_descriptors();
  std::map<Ticket, Link*> waiting_;
  Ticket arrivals_ = 0;
};

}  // namespace bps::tcp

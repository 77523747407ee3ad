// A spare server's side of custody.h: finds out which of its results every host has.
#pragma once

#include <deque>

#include "ps_core/data/collector.h"

namespace bps {

class Tallies {
 public:
  // One more result is about to go to the senders of these. Returns the endpoints to ask for their
  // tally: those that hold up the others, having no more pushes to carry it.
  std::vector<uint32_t> add(const Pieces& pushes);
  void note(uint32_t endpoint, uint32_t received);
  // Of the results for that endpoint, the first so many have reached all hosts.
  uint32_t settled(uint32_t endpoint) { return accounts_[endpoint].settled; }

 private:
  struct Account {  // These wrap around.
    uint32_t sent = 0;
    uint32_t received = 0;
    uint32_t settled = 0;
    bool is_asked = false;
  };
  using Receivers = std::vector<uint32_t>;

  bool lacks_oldest(uint32_t endpoint);

  std::unordered_map<uint32_t, Account> accounts_;
  std::deque<Receivers> unsettled_;  // Oldest first.
  size_t since_settling_ = 0;
};

}  // namespace bps

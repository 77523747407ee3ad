// An ack tracker finds out which of a spare server's results are settled, which means that every
// host that was sent the result has received it. replay_log.h describes the protocol.
//
// The aggregator of each I/O thread of a server owns one tracker.
#pragma once

#include <deque>

#include "ps_core/endpoint/collector.h"

namespace bps {

// In every method, `host` is an endpoint.
class AckTracker {
 public:
  // Notes that one more result is about to go to the senders of `pushes`.
  //
  // Returns the hosts that should be asked for their ack count. These hosts keep an old result from
  // settling, because they have sent no later push that would carry their count.
  std::vector<uint32_t> add_result(const Pieces& pushes);
  // Throws Garbled if the count goes backwards, or exceeds the number of results that were sent.
  void note_ack_count(uint32_t host, uint32_t received);
  // How many of the results for `host` are settled. Results settle in the order of sending.
  uint32_t settled(uint32_t host) { return counts_[host].settled; }

 private:
  // The results for one host. The counts wrap around.
  struct Counts {
    uint32_t sent = 0;
    uint32_t received = 0;
    uint32_t settled = 0;
    bool is_asked = false;  // A kAckRequest is unanswered.
  };
  using Receivers = std::vector<uint32_t>;

  // For a receiver of the oldest unsettled result: whether it has yet to acknowledge that result.
  bool lacks_oldest(uint32_t host);

  std::unordered_map<uint32_t, Counts> counts_;
  std::deque<Receivers> unsettled_;  // One entry for each unsettled result, oldest first.
  size_t results_since_settling_ = 0;
};

}  // namespace bps

// A replay log holds the results that a host keeps so that the job can survive a spare server.
//
// Results overwrite the inputs. If a server dies when only some hosts have a chunk's result, the
// chunk cannot be summed again, because those hosts no longer have their pieces. Therefore:
//
// 1. A host keeps each result from a spare until it is *settled*: until all hosts have it.
// 2. Each push tells the server the host's *ack count*: how many results the host has received.
//    Each result tells the host how many of its results are settled. So normally this costs no
//    extra message and no wait. See ack_tracker.h.
// 3. After a loss, each host sends the chunk's substitute either the result that it kept, or its
//    piece if it has no result yet.
// 4. If any host had the result, the substitute passes it on to the others. Otherwise the
//    substitute has every piece, and sums them.
//
// The relay of each I/O thread owns one log.
#pragma once

#include <deque>
#include <unordered_map>

#include "ps_core/protocol/header.h"

namespace bps {

// In every method, `server` is an endpoint.
class ReplayLog {
 public:
  struct Result {
    Header header;
    Buffer payload;
    uint32_t substitute;  // The endpoint that gets this result if its server is lost.
  };

  uint32_t ack_count(uint32_t server) { return servers_[server].received; }

  // Keeps a new result, and drops the older results that its header reports as settled.
  void keep(uint32_t server, Result result) {
    ServerLog& log = servers_[server];
    const uint32_t unsettled = ++log.received - result.header.ack_count;
    log.results.push_back(std::move(result));
    if (unsettled > log.results.size()) throw Garbled();
    while (log.results.size() > unsettled) log.results.pop_front();
  }

  // Returns the results that were kept for a lost server. Its replacement counts from zero.
  std::deque<Result> release(uint32_t server) {
    return std::exchange(servers_[server], {}).results;
  }

 private:
  struct ServerLog {
    uint32_t received = 0;       // The ack count. It wraps around.
    std::deque<Result> results;  // The unsettled ones, oldest first.
  };

  std::unordered_map<uint32_t, ServerLog> servers_;
};

}  // namespace bps

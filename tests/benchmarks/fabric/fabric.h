// The simulated network. Every port reaches every other after the same delay, and nothing is lost.
//
// A port gives all of its send queues the same rate, and each of those keeps its posts in order.
// On verbs each path is such a queue. On EFA each rail has two. What arrives at a port waits in one
// queue, as in a switch with endless buffers.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace bps::simulated {

struct Flight;

struct Port {
  double gbit_per_second = 0;
  // A post's turn comes when each busy queue has sent as many bytes as its own.
  std::multimap<uint64_t, Flight*> waiting = {};
  uint64_t turn = 0;
  bool is_sending = false;
  double receives_until = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
};

struct Host {
  std::vector<Port> ports;
  uint64_t writes = 0;
  uint64_t packets = 0;
};

struct Fabric {
  double delay = 0;           // One way, in seconds.
  bool is_like_verbs = true;  // Otherwise it is like EFA.
  Host* opening = nullptr;    // The host whose vans are being made.
};

extern Fabric fabric;

}  // namespace bps::simulated

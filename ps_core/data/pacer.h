// Sizes one lane's window and chunks from the rate that it measures.
//
// A sum is as late as its last piece, so long queues only let the hosts drift apart, lose packets
// and delay urgent tensors. The window holds what the path needs plus a few milliseconds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ps_core/data/topology.h"

namespace bps {

struct Delivery {
  size_t bytes;
  uint32_t site;
  double latency;     // From sending the chunk to having its result.
  double elapsed;     // Since the last delivery, not counting time with nothing in flight.
  bool backlog;       // More was waiting for the window.
  double waited = 0;  // Of the latency, the time at the server for other hosts' pieces.
  bool without_spares = false;  // Its operation's plan left them all out.
};

class Pacer {
 public:
  Pacer(const Topology& topology, uint32_t lanes);

  void record(const Delivery& delivery, double round_trip);

  size_t window(double round_trip) const;
  uint32_t chunk_bytes(double largest_share) const;
  // Up to this size a tensor travels with its offer, whole. That saves a round trip, but one host
  // must take it from all the others.
  size_t eager_bytes() const;

 private:
  double queue_bytes() const;

  const Topology& topology_;
  uint32_t lanes_;
  double rate_;  // Bytes of tensor each second, through this lane.

  struct Epoch {
    double bytes = 0;
    double seconds = 0;
    double byte_seconds = 0;
  } epoch_;
};

}  // namespace bps

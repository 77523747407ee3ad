// The pacer sizes the window and the chunks of one I/O thread from the rate that it measures.
//
// The *window* is the number of bytes that may be in flight. A sum is as late as its last piece, so
// long queues gain nothing: they let the hosts drift apart, lose packets and delay urgent tensors.
// The window therefore holds what the path needs, plus a short queue Q:
//
//   Q      = min(8 ms x rate, max(4 MiB, 0.5 ms x rate, 2 x least latency of a large chunk x rate))
//   window = Q + 2 x round trip x rate, and at least 64 KiB
//   round  = min(Q, 4 MiB) / 4
//
// A *round* is one chunk for each summing site. It grows to Q / 3 if its largest chunk is under
// 16 KiB, and up to fourfold for a large sum, since that saves much CPU time. However many sites
// there are, the largest chunk has at least 8 KiB, and on a fast link 32 to 128 KiB. A job on one
// host has no link to measure, and its sizes are fixed so that chunks stay in the cache.
//
// Each I/O thread owns one pacer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ps_core/topology/topology.h"

namespace bps {

// What a rank measures when a chunk's result arrives. Times are in seconds.
struct Delivery {
  size_t bytes = 0;
  uint32_t site = 0;     // Where the chunk was summed.
  double latency = 0;    // From sending the chunk to having its result.
  double elapsed = 0;    // Since the previous delivery, less any time with nothing in flight.
  bool backlog = false;  // More chunks were waiting for room in the window.
  double waited = 0;  // The part of `latency` spent at the site, waiting for other hosts' pieces.
  uint8_t speed = 0;  // Of that site in the chunk's plan.
  bool is_own_site = false;
};

class Pacer {
 public:
  // The process's I/O threads share one link, so each starts with its part of the assumed rate.
  Pacer(const Topology& topology, uint32_t io_thread_count);

  void record(const Delivery& delivery, double round_trip);

  size_t window(double round_trip) const;
  // Widens that for an operation whose rounds, over all I/O threads, have `round_bytes`.
  size_t window_for_rounds(size_t window, size_t round_bytes) const;
  // `tensor_bytes` is the size of a dense sum, and 0 for any other operation.
  uint32_t chunk_bytes(double largest_share, size_t tensor_bytes = 0) const;
  // Up to this size, a tensor travels whole with its match request. That saves a round trip, but
  // one host must then receive the tensor from all the others.
  size_t eager_bytes() const;

 private:
  // The deliveries since the rate was last reviewed.
  struct Interval {
    double bytes = 0;
    double seconds = 0;
    double byte_seconds = 0;  // The sum of bytes x latency.
  };

  void note_latency(const Delivery& delivery);
  double queue_bytes() const;  // Q.

  const Topology& topology_;
  uint32_t io_thread_count_;
  double rate_;          // Tensor bytes per second, through this I/O thread.
  double assumed_rate_;  // The part of it that is left of the first guess.
  // Of the chunks that other sites have summed, and that had about `timed_bytes_`.
  double least_latency_ = 0;
  size_t timed_bytes_ = 0;
  Interval interval_;
};

}  // namespace bps

#include "ps_core/schedule/pacer.h"

#include <algorithm>

#include "transports/van.h"

namespace bps {
namespace {

constexpr double kKiB = 1024;
constexpr double kInitialRate = 125e6;  // 1 Gbit/s
// A longer round trip may only show that the hosts are busy, so it takes a measured rate to fill
// it.
constexpr double kLongestRoundTripAtAssumedRate = 0.02;
// The queue is long enough to bridge a late wake-up on any host, and switches can still buffer it.
constexpr double kQueueSeconds = 0.008;
// More would fall out of the caches. Only a link that would otherwise run empty gets more:
// enough for the hosts' skew, and for a chunk's way.
constexpr double kCachedQueueBytes = 4096 * kKiB;
constexpr double kMinQueueSeconds = 0.0005;
constexpr double kLatenciesInQueue = 2;
constexpr double kRoundsInQueue = 4;
constexpr double kMinWindow = 64 * kKiB;
constexpr double kMaxWindow = 256 * 1024 * kKiB;
constexpr double kMinChunk = 8 * kKiB;
// A job with many sites has small chunks, whose packets and wake-ups take most of its CPU time. So
// a chunk grows to this size, as long as the queue holds three rounds. With fewer, the balancer
// sometimes misjudges slow spares.
constexpr double kSmallChunk = 16 * kKiB;
constexpr double kFewestRoundsInQueue = 3;
// A chunk costs some microseconds whatever its size. So a fast thread gets chunks that take this
// long, as far as the next three sizes allow. A longer round leaves the links idle at both ends of
// a step, and takes more memory at every site.
constexpr double kMinChunkSeconds = 20e-6;
constexpr double kAmpleChunk = 128 * kKiB;
constexpr double kLongRound = 6144 * kKiB;
constexpr double kSmallFastChunk = 32 * kKiB;
// Each chunk costs wake-ups, system calls and packets. Chunks of these sizes take a third less CPU
// time than those of 40 KiB. Smaller ones gain too little to be worth a longer queue.
constexpr double kMinBulkChunk = 96 * kKiB;
constexpr double kMaxBulkChunk = 192 * kKiB;
// A tensor's last round overlaps with nothing, so it should be a small part of the tensor.
constexpr double kMinBulkRounds = 48;
// On one host, a chunk should still be in the core's own cache when its result comes back.
constexpr double kSingleHostWindow = 512 * kKiB;
constexpr double kMinSingleHostChunk = 32 * kKiB;
// The home host should receive all hosts' copies of an eager tensor in this time.
constexpr double kEagerSeconds = 100e-6;
constexpr double kMaxEager = 64 * kKiB;

}  // namespace

Pacer::Pacer(const Topology& topology, uint32_t io_thread_count)
    : topology_(topology),
      io_thread_count_(io_thread_count),
      rate_(kInitialRate / io_thread_count),
      assumed_rate_(rate_) {}

void Pacer::record(const Delivery& delivery, double round_trip) {
  const auto bytes = static_cast<double>(delivery.bytes);
  if (!delivery.is_own_site) note_latency(delivery);
  interval_.bytes += bytes;
  interval_.seconds += delivery.elapsed;
  interval_.byte_seconds += bytes * delivery.latency;
  const auto window_bytes = static_cast<double>(window(round_trip));
  const double target_latency = kQueueSeconds + 2 * round_trip;
  if (interval_.bytes < 2 * window_bytes && interval_.seconds < 4 * target_latency) return;
  // The interval shows the link's rate only if the window was full or queues grew. Otherwise a low
  // rate means that the caller had little to send, and a high rate is a burst.
  const bool queues_grew = interval_.byte_seconds > interval_.bytes * target_latency;
  if (delivery.backlog || queues_grew) {
    rate_ = (rate_ + interval_.bytes / std::max(interval_.seconds, 1e-6)) / 2;
    assumed_rate_ /= 2;
  }
  interval_ = {};
}

// Small chunks are quicker than large ones, and on RDMA they need no grant. So only the largest
// chunks so far count.
void Pacer::note_latency(const Delivery& delivery) {
  if (delivery.bytes > 2 * timed_bytes_) {
    timed_bytes_ = delivery.bytes;
    least_latency_ = delivery.latency;
  } else if (2 * delivery.bytes > timed_bytes_) {
    least_latency_ = std::min(least_latency_, delivery.latency);
  }
}

double Pacer::queue_bytes() const {
  const double needed = rate_ * std::max(kMinQueueSeconds, kLatenciesInQueue * least_latency_);
  return std::min(rate_ * kQueueSeconds, std::max(kCachedQueueBytes, needed));
}

size_t Pacer::window(double round_trip) const {
  if (topology_.hosts() == 1) return size_t{2} * topology_.ranks() * chunk_bytes(1);
  const double on_path = (rate_ - assumed_rate_) * round_trip +
                         assumed_rate_ * std::min(round_trip, kLongestRoundTripAtAssumedRate);
  return static_cast<size_t>(std::clamp(queue_bytes() + 2 * on_path, kMinWindow, kMaxWindow));
}

// With less than two rounds in flight, some summing sites would be idle. A long round also delays
// each of its chunks twice, on the way to its site and back, which the window must cover.
size_t Pacer::window_for_rounds(size_t window, size_t round_bytes) const {
  const size_t two_rounds = 2 * round_bytes / io_thread_count_;
  const bool is_long = static_cast<double>(round_bytes) > kCachedQueueBytes;
  return is_long ? window + two_rounds : std::max(window, two_rounds);
}

uint32_t Pacer::chunk_bytes(double largest_share, size_t tensor_bytes) const {
  if (topology_.hosts() == 1) {
    return static_cast<uint32_t>(
        std::max(kSingleHostWindow / 2 / topology_.ranks(), kMinSingleHostChunk));
  }
  const double queue = std::min(queue_bytes(), kCachedQueueBytes);
  const double fast = std::clamp(kLongRound * largest_share, kSmallFastChunk, kAmpleChunk);
  double bytes =
      std::max(queue / kRoundsInQueue * largest_share, std::min(rate_ * kMinChunkSeconds, fast));
  bytes = std::max(bytes, std::min(kSmallChunk, queue / kFewestRoundsInQueue * largest_share));
  const double round = std::min(queue, static_cast<double>(tensor_bytes) / kMinBulkRounds);
  const double bulk = std::min(round * largest_share, kMaxBulkChunk);
  if (bulk >= kMinBulkChunk) bytes = std::max(bytes, bulk);
  return static_cast<uint32_t>(std::clamp(bytes, kMinChunk, double{kMaxPayload}));
}

size_t Pacer::eager_bytes() const {
  if (topology_.hosts() == 1) return static_cast<size_t>(2 * kMaxEager / topology_.ranks());
  const double limit =
      std::min(rate_ * io_thread_count_ * kEagerSeconds / (topology_.hosts() - 1), kMaxEager);
  // The size grows in coarse steps, so that ranks with slightly different rates agree on it.
  size_t bytes = 1024;
  while (static_cast<double>(4 * bytes) <= limit) bytes *= 4;
  return bytes;
}

}  // namespace bps

#include "ps_core/data/pacer.h"

#include <algorithm>

#include "transports/van.h"

namespace bps {
namespace {

constexpr double kKiB = 1024;
constexpr double kFirstRate = 125e6;  // 1 Gbit/s
// Enough to ride out a late wake-up on any host, and less than switches can buffer.
constexpr double kQueueSeconds = 0.008;
constexpr double kMaxQueueBytes = 4096 * kKiB;  // More would fall out of the caches.
constexpr double kRoundsInQueue = 4;
constexpr double kMinWindow = 64 * kKiB;
constexpr double kMaxWindow = 32768 * kKiB;
constexpr double kMinChunk = 8 * kKiB;
// On one host, a chunk should still be in the core's own cache when its result comes back.
constexpr double kHostWindow = 512 * kKiB;
constexpr double kMinHostChunk = 32 * kKiB;
constexpr double kEagerSeconds = 100e-6;
constexpr double kMaxEager = 64 * kKiB;

}  // namespace

Pacer::Pacer(const Topology& topology, uint32_t lanes)
    : topology_(topology), lanes_(lanes), rate_(kFirstRate / lanes) {}

void Pacer::record(const Delivery& delivery, double round_trip) {
  const auto bytes = static_cast<double>(delivery.bytes);
  epoch_.bytes += bytes;
  epoch_.seconds += delivery.elapsed;
  epoch_.byte_seconds += bytes * delivery.latency;
  const auto allowed = static_cast<double>(window(round_trip));
  const double target = kQueueSeconds + 2 * round_trip;
  if (epoch_.bytes < 2 * allowed && epoch_.seconds < 4 * target) return;
  // With little to send, a low rate is the caller's and a high one a burst, unless queues grew.
  if (delivery.backlog || epoch_.byte_seconds > epoch_.bytes * target) {
    rate_ = (rate_ + epoch_.bytes / std::max(epoch_.seconds, 1e-6)) / 2;
  }
  epoch_ = {};
}

double Pacer::queue_bytes() const { return std::min(rate_ * kQueueSeconds, kMaxQueueBytes); }

size_t Pacer::window(double round_trip) const {
  if (topology_.hosts() == 1) return size_t{2} * topology_.ranks() * chunk_bytes(1);
  return static_cast<size_t>(
      std::clamp(queue_bytes() + 2 * rate_ * round_trip, kMinWindow, kMaxWindow));
}

uint32_t Pacer::chunk_bytes(double largest_share) const {
  if (topology_.hosts() == 1) {
    return static_cast<uint32_t>(std::max(kHostWindow / 2 / topology_.ranks(), kMinHostChunk));
  }
  const double bytes = queue_bytes() / kRoundsInQueue * largest_share;
  return static_cast<uint32_t>(std::clamp(bytes, kMinChunk, double{kMaxPayload}));
}

size_t Pacer::eager_bytes() const {
  if (topology_.hosts() == 1) return static_cast<size_t>(2 * kMaxEager / topology_.ranks());
  const double limit =
      std::min(rate_ * lanes_ * kEagerSeconds / (topology_.hosts() - 1), kMaxEager);
  size_t bytes = 1024;  // In coarse steps, so that ranks with slightly different rates agree.
  while (static_cast<double>(4 * bytes) <= limit) bytes *= 4;
  return bytes;
}

}  // namespace bps

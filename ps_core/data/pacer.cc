#include "ps_core/data/pacer.h"

#include <algorithm>
#include <cstdlib>

#include "transports/van.h"

namespace bps {
namespace {

double tune(const char* n, double d) {
  const char* v = getenv(n);
  return v ? atof(v) : d;
}
constexpr double kKiB = 1024;
constexpr double kFirstRate = 125e6;  // 1 Gbit/s
// Enough to ride out a late wake-up on any host, and less than switches can buffer.
const double kQueueSeconds = tune("T_Q", 0.008);
const double kMaxQueueBytes = tune("T_MAXQ", 4096) * kKiB;  // More would fall out of the caches.
constexpr double kMinWindow = 64 * kKiB;
constexpr double kMaxWindow = 65536 * kKiB;
const double kRoundSeconds = tune("T_R", 0.002);
const double kMinChunk = tune("T_MINC", 8) * kKiB;
const double kMaxChunk = tune("T_MAXC", 512) * kKiB;
// On one host, the pieces of one chunk should fit in a core's cache together.
const double kHostRoundBytes = tune("T_HR", 512) * kKiB;
const double kHostWindow = tune("T_HW", 2048) * kKiB;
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

size_t Pacer::window(double round_trip) const {
  if (topology_.hosts() == 1) return static_cast<size_t>(kHostWindow);
  const double bytes = std::min(rate_ * kQueueSeconds, kMaxQueueBytes) + 2 * rate_ * round_trip;
  return static_cast<size_t>(std::clamp(bytes, kMinWindow, kMaxWindow));
}

uint32_t Pacer::chunk_bytes(double largest_share) const {
  const double round = std::min(rate_ * kRoundSeconds, kMaxQueueBytes / 4);
  const double bytes =
      topology_.hosts() == 1 ? kHostRoundBytes / topology_.ranks() : round * largest_share;
  return static_cast<uint32_t>(std::clamp(bytes, kMinChunk, kMaxChunk));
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

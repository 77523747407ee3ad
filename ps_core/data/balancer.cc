#include "ps_core/data/balancer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ps_core/data/layout.h"
#include "ps_core/text.h"

namespace bps {
namespace {

constexpr double kEpochSeconds = 0.1;
constexpr int kSlowEpochs = 3;     // Fewer could be another process's burst.
constexpr double kHealthy = 0.88;  // Of the hosts' capacity.
constexpr double kHeadroom = 0.95;
constexpr double kUseless = 0.15;  // A spare this slow gains too little for its delay.
// Measuring and second chances cost speed, so they are this much rarer than they are long.
constexpr double kRarity = 100;
constexpr double kMinPatience = 30;

double patience_after(double seconds) { return std::max(kMinPatience, kRarity * seconds); }

}  // namespace

Balancer::Balancer(const Topology& topology, bool vocal)
    : topology_(topology),
      vocal_(vocal),
      traffic_(topology.sites().size()),
      limits_(topology.sites().size()) {
  for (const Site& site : topology.sites()) has_spares_ |= site.link_share > 0;
  has_spares_ &= topology.hosts() > 1;
}

void Balancer::record(const Delivery& delivery, double time) {
  if (!has_spares_ || !delivery.backlog) return;
  const auto bytes = static_cast<double>(delivery.bytes);
  traffic_[delivery.site].bytes += bytes;
  traffic_[delivery.site].byte_seconds += bytes * delivery.latency;
  seconds_ += delivery.elapsed;
  if (seconds_ < std::max(kEpochSeconds, 4 * delivery.latency)) return;
  judge(time);
  std::fill(traffic_.begin(), traffic_.end(), Traffic{});
  seconds_ = 0;
}

void Balancer::judge(double time) {
  Traffic on_hosts;
  double total = 0;
  for (size_t site = 0; site < traffic_.size(); ++site) {
    total += traffic_[site].bytes;
    if (site >= topology_.hosts()) continue;
    on_hosts.bytes += traffic_[site].bytes;
    on_hosts.byte_seconds += traffic_[site].byte_seconds;
  }
  // A host sends all that it does not serve, and n - 1 copies of what it does.
  const double n = topology_.hosts();
  const double load = (total + (n - 2) / n * on_hosts.bytes) / seconds_;
  if (on_hosts.bytes == total) {
    host_capacity_ = measuring_ ? load : std::max(load, (3 * host_capacity_ + load) / 4);
    if (std::exchange(measuring_, false)) measuring_seconds_ = 0;
    measuring_seconds_ = std::min(measuring_seconds_ + seconds_, 10 * kEpochSeconds);
    measured_at_ = time;
    slow_epochs_ = 0;
    return;
  }
  const bool worse_than_alone = total / seconds_ * 2 * (n - 1) / n < 0.96 * host_capacity_;
  if (host_capacity_ == 0) {
    measuring_ = true;
  } else if (load >= kHealthy * host_capacity_ && !worse_than_alone) {
    slow_epochs_ = 0;
  } else {
    slow_seconds_ = (slow_epochs_ == 0 ? 0 : slow_seconds_) + seconds_;
    if (++slow_epochs_ < kSlowEpochs || measuring_) return;
    // The hosts' own links may have become slower since they were measured.
    measuring_ = time - slow_seconds_ - measured_at_ > patience_after(measuring_seconds_);
    if (!measuring_) blame(time, on_hosts, worse_than_alone);
  }
}

void Balancer::blame(double time, const Traffic& on_hosts, bool worse_than_alone) {
  double late = 0;
  for (const Traffic& traffic : traffic_) late = std::max(late, traffic.latency() / 2);
  if (on_hosts.latency() > late && !worse_than_alone) return;
  for (size_t site = topology_.hosts(); site < traffic_.size(); ++site) {
    if (traffic_[site].latency() <= late) continue;
    const bool news = limits_[site].capacity == 0;
    const Site& spare = topology_.sites()[site];
    limits_[site] = {traffic_[site].bytes * topology_.hosts() / seconds_ / spare.link_share,
                     time + patience_after(slow_seconds_)};
    if (!vocal_ || !news) continue;
    log(Level::kInfo,
        topology_.member_at(spare.first_endpoint).name() + " carries " +
            std::to_string(std::lround(100 * limits_[site].capacity / host_capacity_)) +
            "% of what a worker's link does, so it gets a smaller share.");
  }
}

uint8_t Balancer::speed(size_t site, double time) const {
  if (measuring_) return 0;
  if (time >= limits_[site].until) return kFullSpeed;
  const double ratio = std::min(kHeadroom * limits_[site].capacity / host_capacity_, 1.0);
  return ratio < kUseless ? 0 : static_cast<uint8_t>(ratio * kFullSpeed);
}

std::vector<uint8_t> Balancer::speeds(double time) const {
  std::vector<uint8_t> speeds;
  bool all_full = true;
  for (size_t site = topology_.hosts(); site < limits_.size(); ++site) {
    speeds.push_back(speed(site, time));
    all_full &= speeds.back() == kFullSpeed;
  }
  if (all_full) speeds.clear();
  return speeds;
}

}  // namespace bps

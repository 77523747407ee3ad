#include "ps_core/data/balancer.h"

#include <algorithm>
#include <cmath>

#include "ps_core/data/layout.h"
#include "ps_core/text.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr double kEpochSeconds = 0.1;
constexpr int kSlowEpochs = 5;  // Fewer could be TCP's slow start, or another process's burst.
// Fractions of the hosts' capacity.
constexpr double kHealthy = 0.88;
constexpr double kAcquitting = 0.95;
constexpr double kSlowEvenForAStart = 0.6;
constexpr double kUseless = 0.15;  // A spare this slow gains too little for its delay.
constexpr double kHeadroom = 0.95;
// Ranks that compute keep their I/O threads from the cores for about this long at most.
constexpr double kBusySeconds = 3;
// Measuring and second chances cost speed, so they are rare.
constexpr double kPatienceSeconds = 30;
constexpr double kPatiencePerSlowSecond = 100;
// But a hiccup of the whole network looks like slow spares, so a first verdict is soon tried again.
constexpr double kFirstPatiencePerSlowSecond = 3;

}  // namespace

void Balancer::Sample::add(const Sample& other) {
  for (size_t site = 0; site < by_site.size(); ++site) by_site[site].add(other.by_site[site]);
  on_hosts.add(other.on_hosts);
  bytes += other.bytes;
  seconds += other.seconds;
  ++epochs;
}

Balancer::Balancer(const Topology& topology, bool vocal)
    : topology_(topology),
      vocal_(vocal),
      epoch_(topology.sites().size()),
      suspect_(topology.sites().size()),
      limits_(topology.sites().size()) {
  for (const Site& site : topology.sites()) has_spares_ |= site.link_share > 0;
  has_spares_ &= topology.hosts() > 1;
}

void Balancer::set_present(uint32_t site, bool present) {
  limits_[site] = {0, 0, 0, !present};
  slow_seconds_ = 0;  // The wait for a silent spare says nothing about the others.
  clear(epoch_);
  clear(suspect_);
}

void Balancer::record(const Delivery& delivery, double time) {
  if (!has_spares_ || !delivery.backlog || limits_[delivery.site].absent) return;
  follow_break(delivery, time);
  const auto bytes = static_cast<double>(delivery.bytes);
  const Traffic traffic{bytes, bytes * std::max(delivery.latency - delivery.waited, 0.0)};
  epoch_.by_site[delivery.site].add(traffic);
  if (delivery.site < topology_.hosts()) epoch_.on_hosts.add(traffic);
  epoch_.bytes += bytes;
  epoch_.seconds += delivery.elapsed;
  epoch_.without_spares &= delivery.without_spares;
  if (++epoch_.chunks < 2 * limits_.size() ||  // Every site that serves must show in an epoch.
      epoch_.seconds < std::max(kEpochSeconds, 4 * delivery.latency)) {
    return;
  }
  if (epoch_.without_spares) {
    learn_capacity(epoch_, time);
  } else {
    judge(time);
  }
  clear(epoch_);
}

// A host sends all that it does not serve, and n - 1 copies of what it does.
double Balancer::load_on_hosts(const Sample& sample) const {
  const double n = topology_.hosts();
  return (sample.bytes + (n - 2) / n * sample.on_hosts.bytes) / sample.seconds;
}

bool Balancer::worse_than_alone(const Sample& sample) const {
  const double n = topology_.hosts();
  return sample.bytes / sample.seconds * 2 * (n - 1) / n < 0.96 * host_capacity_;
}

// Other lanes put the spares back to work once a whole epoch of theirs has gone without. This
// lane's epochs may lie across that break, and there will be no other.
void Balancer::follow_break(const Delivery& delivery, double time) {
  if (measuring_ && delivery.without_spares) {
    break_.bytes += static_cast<double>(delivery.bytes);
    break_.on_hosts.bytes = break_.bytes;
    break_.seconds += delivery.elapsed;
    ++break_.chunks;
    return;
  }
  if (measuring_ && 2 * break_.chunks >= 3 * limits_.size() &&
      break_.seconds >= kEpochSeconds / 2) {
    learn_capacity(break_, time);
    clear(epoch_);
  }
  break_ = Sample(0);
}

void Balancer::learn_capacity(const Sample& sample, double time) {
  const double load = load_on_hosts(sample);
  host_capacity_ = measuring_ ? load : std::max(load, (3 * host_capacity_ + load) / 4);
  measured_at_ = time;
  if (measuring_ && suspect_.epochs >= kSlowEpochs &&
      load_on_hosts(suspect_) < kSlowEvenForAStart * host_capacity_) {
    blame(time);
  }
  measuring_ = false;
  slow_seconds_ = 0;
  clear(suspect_);
}

void Balancer::judge(double time) {
  measuring_ |= host_capacity_ == 0;
  acquit(time);
  if (!measuring_ && load_on_hosts(epoch_) >= kHealthy * host_capacity_ &&
      !worse_than_alone(epoch_)) {
    for (Limit& limit : limits_) {
      if (time > limit.until + kPatienceSeconds) limit.verdicts = 0;
    }
    slow_seconds_ = 0;
    return clear(suspect_);
  }
  suspect_.add(epoch_);
  slow_seconds_ += epoch_.seconds;
  if (measuring_ || suspect_.epochs < kSlowEpochs) return;
  // The hosts' own links may have become slower since they were measured.
  if (time - slow_seconds_ - measured_at_ > kPatienceSeconds) {
    measuring_ = slow_seconds_ > kBusySeconds;
    return;
  }
  blame(time);
  clear(suspect_);
}

double Balancer::load_on_spare(const Sample& sample, size_t site) const {
  return sample.by_site[site].bytes * topology_.hosts() / sample.seconds /
         topology_.sites()[site].link_share;
}

// Chunks that were planned before a verdict may show that it was wrong.
void Balancer::acquit(double time) {
  for (size_t site = topology_.hosts(); site < limits_.size(); ++site) {
    if (time < limits_[site].until && load_on_spare(epoch_, site) >= kAcquitting * host_capacity_) {
      limits_[site] = {};
    }
  }
}

void Balancer::blame(double time) {
  double late = 0;
  for (const Traffic& traffic : suspect_.by_site) late = std::max(late, traffic.transit() / 2);
  if (suspect_.on_hosts.transit() > late && !worse_than_alone(suspect_)) return;
  for (size_t site = topology_.hosts(); site < limits_.size(); ++site) {
    const Traffic& traffic = suspect_.by_site[site];
    if (traffic.transit() <= late) continue;
    const Site& spare = topology_.sites()[site];
    const double capacity = load_on_spare(suspect_, site);
    Limit& limit = limits_[site];
    const bool is_new = time >= limit.until;
    if (is_new) ++limit.verdicts;
    if (vocal_ && is_new) {
      log(Level::kInfo, topology_.member_at(spare.first_endpoint).name() + " carries " +
                            std::to_string(std::lround(100 * capacity / host_capacity_)) +
                            "% of what a worker's link does, so it gets a smaller share.");
    }
    limit.capacity = capacity;
    limit.until = time + (limit.verdicts == 1
                              ? kFirstPatiencePerSlowSecond * slow_seconds_
                              : std::max(kPatienceSeconds, kPatiencePerSlowSecond * slow_seconds_));
  }
}

uint8_t Balancer::speed(size_t site, double time) const {
  if (measuring_ || limits_[site].absent) return 0;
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

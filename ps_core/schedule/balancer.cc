#include "ps_core/schedule/balancer.h"

#include <algorithm>
#include <cmath>

#include "ps_core/schedule/layout.h"
#include "transports/log.h"

namespace bps {
namespace {

// A load counts as lower than another if it is below this fraction of it. Readings of one link
// differ by less. A throttled spare is left the same margin, so that it keeps no queue.
constexpr double kMargin = 0.95;
// A trial leaves a spare this fraction of its share. If it is slow, the hosts' links then carry a
// third more, which is far beyond the margin. If it is not, a sum takes at most a sixth longer.
constexpr double kTrialShare = 0.75;
// A comparison leaves the spares this much. Healthy ones then carry clearly less than their peaks.
constexpr double kComparedShare = kMargin * kMargin;
// The smallest raise that shows beyond both margins. One too many makes a sum take 9% longer.
constexpr double kRaise = 1.15;
// Busy processors make a load vary by up to a third. If it falls further, the link may have
// changed.
constexpr double kDeepestDip = 2.0 / 3;
// Trials soon cost next to nothing, and a spare that has recovered is still back within minutes.
// A peak counts for the shortest term.
constexpr double kMinTermSeconds = 10;
constexpr double kMaxTermSeconds = 80;

// The smallest change of speed that a plan can state.
constexpr double kSpeedStep = 1.0 / kFullSpeed;

}  // namespace

void Balancer::Term::renew(double time) {
  if (time >= ends_at) seconds = std::clamp(2 * seconds, kMinTermSeconds, kMaxTermSeconds);
  ends_at = time + seconds;
}

bool Balancer::Trial::has_gained(double host_load) const {
  return std::max(before.pace, before.load / before.demand) < kMargin * host_load;
}

void Balancer::Peak::note(double new_load, double time) {
  if (time - reached_at > kMinTermSeconds) load = 0;
  if (new_load < kMargin * load) return;
  load = std::max(load, new_load);
  reached_at = time;
}

bool Balancer::Peak::leaves_room_above(double new_load) const {
  return new_load < kMargin * load && new_load > kDeepestDip * load;
}

Balancer::Balancer(const Topology& topology, bool logs)
    : topology_(topology), logs_(logs), meter_(topology), spares_(topology.servers()) {}

void Balancer::set_present(uint32_t site, bool present) {
  // The wait for a silent spare says nothing about the others.
  meter_.restart();
  scale_ = 1;
  for (Spare& spare : spares_) spare.trial.reset();
  Spare& changed = spares_[site - topology_.hosts()];
  changed = {};
  changed.present = present;
}

void Balancer::record(const Delivery& delivery) {
  const uint32_t hosts = topology_.hosts();
  if (spares_.empty() || !delivery.backlog) return;
  if (delivery.site >= hosts && !spares_[delivery.site - hosts].present) return;
  clock_ += delivery.elapsed;
  if (auto reading = meter_.record(delivery)) {
    excuse_dips(*reading);
    review(*reading);
  }
}

// A spare whose link is the limit carries its peak. One that is late in a dip is not to blame.
void Balancer::excuse_dips(Reading& reading) {
  for (size_t server = 0; server < spares_.size(); ++server) {
    Spare& spare = spares_[server];
    SpareReading& seen = reading.spares[server];
    spare.peak.note(seen.load, clock_);
    spare.is_excused = seen.late && !spare.trial && spare.peak.leaves_room_above(seen.load);
    if (spare.is_excused) seen.late = false;
  }
}

void Balancer::review(const Reading& reading) {
  plan_comparison(reading);
  bool must_wait = false;
  for (size_t server = 0; server < spares_.size(); ++server) {
    Spare& spare = spares_[server];
    const SpareReading& seen = reading.spares[server];
    if (spare.trial && clock_ >= spare.trial->ends_at) spare.trial.reset();
    if (spare.trial) {
      must_wait |= continue_trial(*spare.trial, seen, reading.host_load);
    } else if (is_suspect(seen)) {
      const double speed = std::min(kTrialShare * seen.demand, spare.speed);
      spare.trial = Trial{seen, speed, clock_ + kMaxTermSeconds};
      must_wait = true;
    }
  }
  // While any spare may be the limit, the reading does not show what the hosts' links can carry.
  if (must_wait) return;
  note_host_load(reading);
  for (size_t server = 0; server < spares_.size(); ++server) {
    Spare& spare = spares_[server];
    if (spare.trial && spare.trial->has_begun) judge(server, *spare.trial, reading.host_load);
    spare.trial.reset();
    raise(spare, reading.spares[server]);
  }
}

// If the spares sum everything and are equally slow, none of them is late. So the hosts then sum a
// little for one reading: at first, after each term, and when the load has fallen by a quarter.
void Balancer::plan_comparison(const Reading& reading) {
  if (reading.hosts_summed) {
    compared_at_load_ = reading.host_load;
    scale_ = 1;
  } else if (clock_ >= measured_.ends_at || reading.host_load < kTrialShare * compared_at_load_) {
    double spare_links = 0;
    for (size_t server = 0; server < spares_.size(); ++server) {
      if (!spares_[server].present) continue;
      spare_links +=
          spares_[server].speed * topology_.sites()[topology_.hosts() + server].link_share;
    }
    scale_ = spare_links > 0 ? std::min(kComparedShare * topology_.hosts() / spare_links, 1.0) : 1;
  }
}

// A spare that keeps up with the hosts' capacity does no harm, however late it is. If its pace is
// higher still, that capacity is wrong.
bool Balancer::is_suspect(const SpareReading& seen) const {
  const bool keeps_up = clock_ < measured_.ends_at && seen.pace >= kMargin * host_capacity_ &&
                        kMargin * seen.pace <= host_capacity_;
  return seen.late && !keeps_up;
}

bool Balancer::continue_trial(Trial& trial, const SpareReading& seen, double host_load) const {
  const double share = seen.demand / trial.before.demand;
  if (share > (1 + kTrialShare) / 2) {
    // Most of these chunks are of plans from before the trial. If all are, this reading replaces
    // the first, which may date from TCP's slow start, or from before the spare became slow.
    if (seen.late && seen.speed > trial.before.speed - kSpeedStep) trial.before = seen;
    return is_suspect(seen);
  }
  trial.has_begun = true;
  trial.before.load = std::max(trial.before.load, seen.load);
  if (!seen.late) return false;
  // Only a reading without older plans in it can show that there is no gain.
  if (!trial.has_gained(std::max(seen.pace, host_load))) return kMargin * share > kTrialShare;
  trial.speed = 0;
  trial.ends_at = clock_ + kMaxTermSeconds;
  return true;
}

void Balancer::note_host_load(const Reading& reading) {
  const auto is_late = [](const SpareReading& seen) { return seen.late; };
  if (std::any_of(reading.spares.begin(), reading.spares.end(), is_late)) return;
  if (reading.hosts_summed && clock_ >= measured_.ends_at) {
    // An excused spare may yet prove to be slow, which only the former capacity would show.
    const auto is_excused = [](const Spare& spare) { return spare.is_excused; };
    if (std::none_of(spares_.begin(), spares_.end(), is_excused)) host_capacity_ = 0;
    measured_.renew(clock_);
  }
  host_capacity_ = std::max(host_capacity_, reading.host_load);
}

void Balancer::judge(size_t server, const Trial& trial, double host_load) {
  if (!trial.has_gained(host_load)) {
    host_capacity_ = trial.before.pace;
    measured_.renew(clock_);
    return;
  }
  Spare& spare = spares_[server];
  const double capacity = trial.before.load / host_load;
  if (logs_ && spare.speed == 1) {
    const Site& site = topology_.sites()[topology_.hosts() + server];
    log(Level::kInfo, topology_.member_at(site.first_endpoint).name() + " carries " +
                          std::to_string(std::lround(100 * capacity)) +
                          "% of what a worker's link does, so it gets a smaller share.");
  }
  spare.speed = kMargin * capacity;
  spare.throttled.renew(clock_);
}

// Each raise starts from the speed that the spare was seen to keep up with. So a long sum, which
// has only one plan, leads to only one raise.
void Balancer::raise(Spare& spare, const SpareReading& seen) const {
  if (clock_ < spare.throttled.ends_at) return;
  spare.speed = std::clamp(kRaise * seen.speed + kSpeedStep, spare.speed, 1.0);
}

std::vector<uint8_t> Balancer::speeds() const {
  std::vector<uint8_t> speeds;
  bool all_full = true;
  for (const Spare& spare : spares_) {
    const bool is_on_trial = spare.trial && clock_ < spare.trial->ends_at;
    const double speed = is_on_trial ? spare.trial->speed : scale_ * spare.speed;
    speeds.push_back(spare.present ? static_cast<uint8_t>(speed * kFullSpeed) : 0);
    all_full &= speeds.back() == kFullSpeed;
  }
  if (all_full) speeds.clear();
  return speeds;
}

}  // namespace bps

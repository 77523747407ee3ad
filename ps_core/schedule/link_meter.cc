#include "ps_core/schedule/link_meter.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ps_core/schedule/layout.h"

namespace bps {
namespace {

// On equal links, a spare's chunks take up to 2.5 times as long as the hosts', since they are
// larger. Behind a slow link they take 7 times as long or more.
constexpr double kLateFactor = 3;
// An interval lasts for this many mean latencies, in each of which one window is delivered. So the
// chunks in flight at its two ends change its load by little.
constexpr double kWindowsInInterval = 8;
// A reading outlasts TCP's shortest timeout of 0.2 s, and has enough intervals to outvote one.
constexpr double kReadingSeconds = 0.25;
constexpr size_t kIntervalsInReading = 3;

}  // namespace

LinkMeter::LinkMeter(const Topology& topology) : topology_(topology) { restart(); }

void LinkMeter::restart() {
  current_ = {{}, std::vector<Chunks>(topology_.servers())};
  intervals_.clear();
  seconds_ = 0;
}

std::optional<Reading> LinkMeter::record(const Delivery& delivery) {
  if (delivery.bytes == 0) return std::nullopt;
  const uint32_t hosts = topology_.hosts();
  const auto bytes = static_cast<double>(delivery.bytes);
  Chunks& chunks =
      delivery.site < hosts ? current_.on_hosts : current_.on_spares[delivery.site - hosts];
  chunks.bytes += bytes;
  chunks.byte_speeds += bytes * delivery.speed / kFullSpeed;
  chunks.byte_transits += bytes * std::max(delivery.latency - delivery.waited, 0.0);
  current_.bytes += bytes;
  current_.byte_latencies += bytes * delivery.latency;
  current_.seconds += delivery.elapsed;
  current_.longest_silence = std::max(current_.longest_silence, delivery.elapsed);
  // A silence does not count towards the interval's length. So the chunks that a pause has held up
  // fall into the same interval as the pause.
  if (current_.seconds - current_.longest_silence <= kWindowsInInterval * current_.mean_latency()) {
    return std::nullopt;
  }
  end_interval();
  if (seconds_ < kReadingSeconds || intervals_.size() < kIntervalsInReading) return std::nullopt;
  Reading reading = read();
  restart();
  return reading;
}

void LinkMeter::end_interval() {
  Interval ended = std::exchange(current_, {{}, std::vector<Chunks>(topology_.servers())});
  summarize(ended);
  const bool is_pause = has_pause(ended);
  if (!is_pause) {
    seconds_ += ended.seconds;
    intervals_.push_back(std::move(ended));
  } else if (had_pause_) {
    restart();  // Amid many pauses, the few other intervals would be a biased sample.
  }
  had_pause_ = is_pause;
}

void LinkMeter::summarize(Interval& interval) const {
  const double n = topology_.hosts();
  double quickest_spare = std::numeric_limits<double>::infinity();
  double spare_links = 0;
  interval.bytes_of_busiest_site = interval.on_hosts.bytes / n;
  for (size_t server = 0; server < interval.on_spares.size(); ++server) {
    const Chunks& chunks = interval.on_spares[server];
    if (chunks.bytes > 0) quickest_spare = std::min(quickest_spare, chunks.mean_transit());
    spare_links += chunks.mean_speed() * link_share_of(server);
    interval.bytes_of_busiest_site = std::max(interval.bytes_of_busiest_site, chunks.bytes);
  }
  interval.surplus = std::max(spare_links / n, 1.0);
  // One in n of the hosts' chunks is summed on this host, and has no transit.
  const double others =
      interval.on_hosts.bytes > 0 ? interval.on_hosts.mean_transit() * n / (n - 1) : quickest_spare;
  interval.transit_bar = std::max(kLateFactor * others, interval.mean_latency() / 2);
}

// Even a slow link delivers steadily. So a silence that lasts as long as a chunk's whole way is a
// pause, unless one late spare has caused it. That spare's transit is then far above all others'.
bool LinkMeter::has_pause(const Interval& interval) {
  if (interval.longest_silence <= interval.mean_latency()) return false;
  double longest = 0;
  double second = 0;
  for (const Chunks& chunks : interval.on_spares) {
    second = std::max(second, std::min(longest, chunks.mean_transit()));
    longest = std::max(longest, chunks.mean_transit());
  }
  return longest <= std::max(interval.transit_bar, kLateFactor * second);
}

// A host sends each chunk that another site sums, and n - 1 copies of each result that it sums
// itself. If the n hosts sum H of B bytes, each sends (B - H/n) + (n - 1) H/n = B + (n - 2) H/n.
double LinkMeter::bytes_on_host_link(const Interval& interval) const {
  const double n = topology_.hosts();
  return interval.bytes + (n - 2) / n * interval.on_hosts.bytes;
}

double LinkMeter::link_share_of(size_t server) const {
  return topology_.sites()[topology_.hosts() + server].link_share;
}

Reading LinkMeter::read() const {
  Reading reading;
  reading.hosts_summed = true;
  std::vector<double> host_loads;
  for (const Interval& interval : intervals_) {
    host_loads.push_back(bytes_on_host_link(interval) / interval.seconds);
    reading.hosts_summed &= interval.on_hosts.bytes > 0;
  }
  std::sort(host_loads.begin(), host_loads.end());
  reading.host_load = host_loads[host_loads.size() / 2];
  for (size_t server = 0; server < topology_.servers(); ++server) {
    reading.spares.push_back(read_spare(server));
  }
  return reading;
}

SpareReading LinkMeter::read_spare(size_t server) const {
  const auto is_late = [server](const Interval& interval) {
    return interval.on_spares[server].mean_transit() > interval.transit_bar;
  };
  SpareReading spare;
  spare.late =
      2 * static_cast<size_t>(std::count_if(intervals_.begin(), intervals_.end(), is_late)) >
      intervals_.size();
  double seconds = 0;
  double bytes = 0;
  double host_bytes = 0;
  double bytes_of_busiest_site = 0;
  for (const Interval& interval : intervals_) {
    if (spare.late && !is_late(interval)) continue;
    const Chunks& chunks = interval.on_spares[server];
    seconds += interval.seconds;
    bytes += chunks.bytes;
    host_bytes += bytes_on_host_link(interval);
    bytes_of_busiest_site += interval.bytes_of_busiest_site;
    spare.speed += interval.seconds * chunks.mean_speed();
    spare.demand += interval.seconds * chunks.mean_speed() / interval.surplus;
  }
  if (spare.speed == 0) return {};
  spare.speed /= seconds;
  spare.demand /= seconds;
  spare.load = topology_.hosts() * bytes / seconds / link_share_of(server);
  // A spare with a small share can fall behind for long before it fills the window and slows the
  // hosts down. One with large chunks may also fall behind in a worker's own queue.
  spare.pace = 2 * bytes < bytes_of_busiest_site ? spare.load / spare.demand : host_bytes / seconds;
  return spare;
}

}  // namespace bps

// The link meter turns deliveries into readings: what each link carried, and which spare servers
// were late against the other summing sites at the same moment.
//
// A chunk's *transit* is its latency, less the time that it waited at the site for other hosts. A
// link that limits a sum collects the window in its queue, and the other queues run empty. So a
// spare is *late* in an interval if both of these hold for the mean transit of its chunks:
//
// - It is several times that of the chunks that other hosts sum, or else the quickest spare. A full
//   link at a worker, or a worker that is short of CPU, delays the chunks of all sites.
// - It is at least half of the mean latency of all chunks. Otherwise the window waits elsewhere.
//
// Only time with a full window counts, and only intervals without a pause. At other times no link
// is the limit.
//
// Each balancer owns one meter.
#pragma once

#include <optional>
#include <vector>

#include "ps_core/schedule/pacer.h"

namespace bps {

// Loads are in bytes per second on one link, through this I/O thread.
struct SpareReading {
  // Whether it was late in most intervals. If so, the other fields describe only those.
  bool late = false;
  double load = 0;
  double speed = 0;  // In the plans of its chunks, from 0 to 1.
  // The load that those plans ask of it, as a fraction of a host's. That is its speed, unless the
  // spares have more links than the hosts can fill.
  double demand = 0;
  double pace = 0;  // The load on a host's link that it kept up with.
};

struct Reading {
  double host_load = 0;              // The median of the intervals.
  bool hosts_summed = false;         // In every interval.
  std::vector<SpareReading> spares;  // One for each server.
};

class LinkMeter {
 public:
  explicit LinkMeter(const Topology& topology);

  // Only for deliveries with a backlog. Returns a reading if this one completes it.
  std::optional<Reading> record(const Delivery& delivery);
  // Forgets the deliveries since the last reading.
  void restart();

 private:
  // The chunks that one spare, or all hosts, summed in an interval.
  struct Chunks {
    double bytes = 0;
    double byte_speeds = 0;    // The sum of bytes x planned speed.
    double byte_transits = 0;  // The sum of bytes x transit.

    double mean_speed() const { return bytes > 0 ? byte_speeds / bytes : 0; }
    double mean_transit() const { return bytes > 0 ? byte_transits / bytes : 0; }
  };

  struct Interval {
    Chunks on_hosts;
    std::vector<Chunks> on_spares;
    double bytes = 0;
    double byte_latencies = 0;
    double seconds = 0;
    double longest_silence = 0;  // Between two deliveries.
    // These three are set at its end.
    double transit_bar = 0;  // A spare with a longer mean transit is late.
    double surplus = 1;      // The spares' planned links over the hosts' links, and at least 1.
    double bytes_of_busiest_site = 0;

    double mean_latency() const { return byte_latencies / bytes; }
  };

  void end_interval();
  void summarize(Interval& interval) const;
  static bool has_pause(const Interval& interval);
  double bytes_on_host_link(const Interval& interval) const;
  double link_share_of(size_t server) const;
  Reading read() const;
  SpareReading read_spare(size_t server) const;

  const Topology& topology_;
  Interval current_;
  bool had_pause_ = false;           // In the interval before the current one.
  std::vector<Interval> intervals_;  // Since the last reading.
  double seconds_ = 0;               // Of those intervals.
};

}  // namespace bps

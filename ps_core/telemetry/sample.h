// Identity and Sample: who a process is, and a snapshot of its counters. Both go into recordings
// and into the answers to `bps status`, so a change here raises kRecordingVersion and
// kProtocolVersion. They are plain values. Times are seconds on the process's monotonic clock.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

// These limits keep a sample within one control message.
constexpr size_t kMaxFactBytes = size_t{32} << 10;
constexpr size_t kMaxPendingShown = 8;
constexpr size_t kMaxRanksShown = 4096;
constexpr size_t kMaxSitesShown = 4096;
constexpr size_t kMaxThreadsShown = 4096;
constexpr size_t kMaxTablesShown = 256;

struct Identity {
  uint64_t job = 0;  // A random id, which is new for each generation.
  uint32_t generation = 0;
  bool is_server = false;
  int32_t rank = 0;
  uint32_t site = 0;
  uint32_t ranks = 0;
  uint32_t hosts = 0;
  std::string facts;  // JSON about the host and the packages. Only Python reads it.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.job, self.generation, self.is_server, self.rank, self.site, self.ranks,
                    self.hosts, self.facts);
  }
};

// A rank's running totals since its generation began.
struct Totals {
  uint64_t step = 0;
  uint64_t operations = 0;  // This and the two byte counts cover operations that have ended.
  uint64_t bytes = 0;
  uint64_t summed_bytes = 0;
  double waiting = 0;       // Seconds in which the rank was blocked on a result.
  double for_others = 0;    // The part of `waiting` in which another rank had yet to submit.
  double transferring = 0;  // Seconds in which chunks were on their way.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.step, self.operations, self.bytes, self.summed_bytes, self.waiting,
                    self.for_others, self.transferring);
  }
};

// An operation that the rank has submitted, and that has not ended.
struct PendingOperation {
  double submitted_at = 0;
  uint64_t bytes = 0;
  bool matched = false;
  std::string name;
  std::vector<int32_t> ranks;  // The ranks of its process set. Empty for the whole job.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.submitted_at, self.bytes, self.matched, self.name, self.ranks);
  }
};

// What this process has exchanged with one other site over the network.
struct SiteTraffic {
  uint32_t site = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t chunks = 0;     // How many chunks the site has served for this process.
  uint64_t queued_ns = 0;  // The sum, over those chunks, of round trip time - ping time.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.site, self.sent, self.received, self.chunks, self.queued_ns);
  }
};

// The CPU time of one thread, from the kernel's scheduler.
struct ThreadUse {
  uint32_t id = 0;
  bool is_ours = false;  // The core has started it, and not the script or its framework.
  uint64_t running_ns = 0;
  uint64_t queued_ns = 0;  // Time in which it was ready to run, but had no CPU.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.is_ours, self.running_ns, self.queued_ns);
  }
};

// What a process holds of one table, with its copies of other holders' shards.
struct TableUse {
  std::string name;
  uint64_t rows = 0;
  uint64_t bytes = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.name, self.rows, self.bytes);
  }
};

struct Sample {
  double time = 0;
  Totals totals;
  double last_submission = 0;  // Zero if there was none.
  uint64_t pending_count = 0;
  std::vector<PendingOperation> pending;  // Only the oldest few.
  std::vector<SiteTraffic> traffic;
  uint64_t saved = 0;  // The bytes that packing has kept off the network, in both directions.
  // The bytes that tables have moved over the network. `traffic` leaves them out.
  uint64_t sent_for_tables = 0;
  uint64_t received_for_tables = 0;
  // The rest comes from the kernel. It costs more to read, so most recorded samples lack it.
  std::vector<ThreadUse> threads;
  std::vector<uint16_t> cpus;      // The CPUs on which any of the script's threads may run.
  std::vector<uint64_t> counters;  // One number from each of the counter files.
  std::vector<TableUse> tables;    // Not from the kernel, but only in the same samples.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.time, self.totals, self.last_submission, self.pending_count, self.pending,
                    self.traffic, self.threads, self.cpus, self.counters, self.saved, self.tables,
                    self.sent_for_tables, self.received_for_tables);
  }
};

}  // namespace bps

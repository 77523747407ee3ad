// What a process tells of itself, to `bps status` and to a recording. Both are read by
// byteps_like/_diagnosis/samples.py. A change here raises kProtocolVersion and kRecordingVersion.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

// These keep a sample within one message.
constexpr size_t kMostFactBytes = size_t{32} << 10;
constexpr size_t kMostPendingShown = 8;
constexpr size_t kMostRanksShown = 4096;
constexpr size_t kMostSitesShown = 4096;
constexpr size_t kMostThreadsShown = 4096;

struct Identity {
  uint64_t job = 0;  // Each generation has its own.
  uint32_t generation = 0;
  bool is_server = false;
  int32_t rank = 0;
  uint32_t site = 0;
  uint32_t ranks = 0;
  uint32_t hosts = 0;
  std::string facts;  // JSON, which only Python reads.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.job, self.generation, self.is_server, self.rank, self.site, self.ranks,
                    self.hosts, self.facts);
  }
};

// Of a rank, since its generation began.
struct Totals {
  uint64_t step = 0;
  uint64_t operations = 0;  // These three count what has ended.
  uint64_t bytes = 0;
  uint64_t summed_bytes = 0;
  double waiting = 0;       // Seconds in which it needed a result,
  double for_others = 0;    // and those of them in which another rank had yet to submit.
  double transferring = 0;  // Seconds in which chunks were on their way.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.step, self.operations, self.bytes, self.summed_bytes, self.waiting,
                    self.for_others, self.transferring);
  }
};

struct PendingOperation {
  double submitted_at = 0;
  uint64_t bytes = 0;
  bool matched = false;
  std::string name;
  std::vector<int32_t> ranks;  // Of its process set. Empty for the whole job.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.submitted_at, self.bytes, self.matched, self.name, self.ranks);
  }
};

// Over the network, with one other site.
struct SiteTraffic {
  uint32_t site = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t chunks = 0;     // That the site has served for this process,
  uint64_t queued_ns = 0;  // and how much longer than a ping they took there and back.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.site, self.sent, self.received, self.chunks, self.queued_ns);
  }
};

struct ThreadUse {
  uint32_t id = 0;
  bool is_ours = false;
  uint64_t running_ns = 0;
  uint64_t queued_ns = 0;  // It could have run, but had no core.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.is_ours, self.running_ns, self.queued_ns);
  }
};

struct Sample {
  double time = 0;
  Totals totals;
  double last_submission = 0;  // Zero if there was none.
  uint64_t pending_count = 0;
  std::vector<PendingOperation> pending;  // The oldest.
  std::vector<SiteTraffic> traffic;
  // The rest is from the kernel. It costs more, so a recording has it only now and then.
  std::vector<ThreadUse> threads;
  std::vector<uint16_t> cpus;      // On which any thread may run.
  std::vector<uint64_t> counters;  // From the files that Python has named.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.time, self.totals, self.last_submission, self.pending_count, self.pending,
                    self.traffic, self.threads, self.cpus, self.counters);
  }
};

}  // namespace bps

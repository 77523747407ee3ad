// What a member's process remembers of its job, so that it can find a successor for a lost
// scheduler, or be that successor. docs/internals/succession.md has the protocol.
//
// The record outlives generations. The process's control threads write it, and its deputy reads it.
#pragma once

#include <limits>
#include <memory>
#include <mutex>
#include <set>

#include "ps_core/control/channel.h"

namespace bps {

// A kServerChange or a kHolderNews. All ranks get these in one order, so the shorter of two ranks'
// lists is always the start of the longer.
struct News {
  Control type = Control::kServerChange;
  std::string fields_as_sent;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.type, self.fields_as_sent);
  }
};

// A server that is in no roster. It may hold tables, so a successor must wait for it too.
struct Standby {
  std::string process;
  std::string deputy;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.process, self.deputy);
  }
};

struct JobRecord {
  // Where the scheduler listens that this process follows. It is empty for the job's first one.
  std::string scheduler;
  std::string loss;         // How the last scheduler was lost.
  bool was_silent = false;  // Whether that was by the timeout.
  bool is_searching = false;
  // While it regroups, a process has two lines. If one has lost a scheduler, the other must leave
  // it.
  std::set<std::string> lost_schedulers;
  // The latest time, by now(), at which every rank is known to have followed this process's
  // scheduler. No part of the job can go on without this process until a timeout after that.
  double united_at = -std::numeric_limits<double>::infinity();
  double clock_offset = 0;  // The scheduler's clock, less now().

  std::vector<std::string> successors;  // The deputies to ask, in order.
  std::vector<Standby> standbys;
  JobConfig config;
  uint64_t latest_roster = 0;        // The id of the last roster that it has had.
  size_t members = 0;                // The size of that roster.
  std::vector<std::string> keepers;  // As in that roster's Briefing.
  // Only a keeper has these: the roster of the last generation that it saw start, and those that
  // came since.
  std::vector<std::shared_ptr<const Roster>> rosters;
  std::vector<News> news;  // Of the last roster's generation.
  bool has_held = false;   // Whether it has been asked to hold tables.
};

class SharedJobRecord {
 public:
  // Calls `function` with the record, under the lock.
  template <typename Function>
  auto with(Function function) {
    const std::lock_guard lock(mutex_);
    return function(record_);
  }
  template <typename T>
  T get(T JobRecord::* field) {
    return with([field](const JobRecord& record) { return record.*field; });
  }
  JobRecord copy() {
    return with([](const JobRecord& record) { return record; });
  }

 private:
  std::mutex mutex_;
  JobRecord record_;
};

}  // namespace bps

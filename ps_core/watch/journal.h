// The records of a timeline, from the threads that make them to the one that writes them.
// docs/timeline.md describes the format.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>

#include "transports/wire.h"

namespace bps {

constexpr uint32_t kRecordingVersion = 1;

enum class Record : uint8_t {
  kIdentity,    // The time, the same by the calendar, Identity
  kClock,       // Asked at, the scheduler's time, answered at
  kSample,      // Sample
  kStep,        // Its beginning, Totals
  kWait,        // From, to
  kOperation,   // Submitted, matched, ended, step, bytes, plan, Kind, failed, name
  kService,     // From, to, seconds of work, bytes, plan, lane
  kFailure,     // Why the generation has ended
  kLostServer,  // The time, and its name
};

class Journal {
 public:
  enum class State : uint8_t {
    kClosed,
    kArmed,  // For a later step. Only the clock is recorded.
    kOpen,
    kClosing,  // What was submitted while it was open has yet to end.
  };

  State state() const { return state_.load(std::memory_order_relaxed); }
  bool is_open() const { return state() == State::kOpen; }

  // From the first of these steps, and up to the second. With 0 as the first it opens at once.
  void arm(uint64_t first_step, uint64_t end_step);
  void close();
  void reach_step(uint64_t step);
  void close_if_closing();

  template <typename... T>
  void add(Record type, const T&... fields) {
    const std::lock_guard lock(mutex_);
    if (has_room()) append(records_, type, fields...);
  }
  // A lane's chunks of one plan make one record, unless others come between them.
  void add_chunk(uint32_t lane, uint64_t plan, double from, double to, uint64_t bytes);

  // Waits that long for another state than `known`, and takes what has been added.
  std::pair<State, Writer> take(State known, std::chrono::milliseconds timeout);

  template <typename... T>
  static void append(Writer& records, Record type, const T&... fields) {
    records.put(type);
    records.put_sized(fields...);
  }

 private:
  struct Service {
    double from = 0;
    double to = 0;
    double work = 0;
    uint64_t bytes = 0;
    uint64_t plan = 0;
  };

  // A disk that hangs costs records, and neither memory nor the job's time.
  static constexpr size_t kMostUnwrittenBytes = size_t{64} << 20;

  bool has_room() const {
    return state() != State::kClosed && records_.size() < kMostUnwrittenBytes;
  }
  void change(State state);
  void end_service(uint32_t lane, const Service& service);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_{State::kClosed};
  uint64_t first_step_ = 0;
  uint64_t end_step_ = 0;
  Writer records_;
  std::map<uint32_t, Service> services_;
};

}  // namespace bps

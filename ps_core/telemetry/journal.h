// Journal holds the records of a timeline until the recorder writes them, and decides in which
// steps records are kept. Any thread may add records, and only the recorder's thread takes them. A
// mutex guards all members, except that the state can be read without it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>

#include "ps_core/telemetry/records.h"
#include "transports/wire.h"

namespace bps {

class Journal {
 public:
  enum class State : uint8_t {
    kClosed,
    kArmed,  // It waits for the first step to record. Until then only clock readings are added.
    kOpen,
    kClosing,  // The last step is over, but some of the recorded operations have yet to end.
  };

  State state() const { return state_.load(std::memory_order_relaxed); }
  bool is_open() const { return state() == State::kOpen; }

  // Prepares to record the steps in [first_step, end_step). If first_step is 0, it opens at once.
  void arm(uint64_t first_step, uint64_t end_step);
  void close();
  // Opens the journal or begins to close it, if this step calls for that.
  void reach_step(uint64_t step);
  // To be called when the last of the recorded operations has ended.
  void close_if_closing();

  // Takes the record's struct from records.h, or that struct's fields in their order.
  template <typename... T>
  void add(Record type, const T&... fields) {
    const std::lock_guard lock(mutex_);
    if (has_room()) append(records_, type, fields...);
  }
  // Notes that an I/O thread has served a chunk. Its consecutive chunks of one operation are merged
  // into one ServiceRecord.
  void add_chunk(uint32_t io_thread, uint64_t plan, double from, double to, uint64_t bytes);

  // Waits until the state differs from `known`, or for the timeout. Returns the state, and all
  // records that have been added since the last call.
  std::pair<State, Writer> take(State known, std::chrono::milliseconds timeout);

  template <typename... T>
  static void append(Writer& records, Record type, const T&... fields) {
    records.put(type);
    records.put_sized(fields...);
  }

 private:
  // Further records are dropped, so that a disk that hangs neither fills memory nor slows the job.
  static constexpr size_t kMaxUnwrittenBytes = size_t{64} << 20;

  bool has_room() const {
    return state() != State::kClosed && records_.size() < kMaxUnwrittenBytes;
  }
  void change(State state);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_{State::kClosed};
  uint64_t first_step_ = 0;
  uint64_t end_step_ = 0;
  Writer records_;
  std::map<uint32_t, ServiceRecord> open_services_;  // By I/O thread. They may still grow.
};

}  // namespace bps

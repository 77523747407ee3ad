// A rank's operations in flight. This is the state that callers' threads and the lanes share.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string_view>

#include "ps_core/data/activity.h"
#include "ps_core/data/operation.h"

namespace bps {

using Operations = std::vector<std::shared_ptr<Operation>>;

// What a rank can tell about an operation that others wait for.
struct Testimony {
  bool submitted = false;
  bool matched = false;  // The stall has ended meanwhile.
  bool joined = false;   // It is not needed, having called join().
  uint64_t calls = 0;    // Grows with each operation of that name, alike on all of its ranks.
  double idle = 0;       // Seconds since it submitted anything.
  std::string last_submitted;
  std::string waiting_for;  // What it has been waiting for others to submit, if anything.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.submitted, self.matched, self.joined, self.calls, self.idle,
                    self.last_submitted, self.waiting_for);
  }
};

class Ledger {
 public:
  using Notice = std::pair<uint64_t, int64_t>;  // A ticket, and a piece of the output or kEnded.
  static constexpr int64_t kEnded = -1;

  // All or none. Throws if a name is in flight in its group, or if the ledger is closed.
  void open(const Operations& operations);
  void fill(Operation& operation, size_t offset, size_t size);  // That much output is final.
  void complete(Operation& operation, std::optional<Failure> failure = std::nullopt);
  void complete_withdrawn(Operation& operation);
  bool wait_done(Operation& operation, std::chrono::milliseconds timeout);
  void await_elsewhere(Operation& operation);  // Somebody needs it, but no thread waits here.
  void announce_step();
  void note_plan(Operation& operation, uint64_t plan);
  // From now on its pieces, and its end, are noticed under this ticket, which is not 0.
  void follow(Operation& operation, uint64_t ticket);
  // False once no more can come.
  bool wait_for_notices(std::vector<Notice>& notices, std::chrono::milliseconds timeout);

  void close();  // Refuses new operations from now on.
  // Fails what is in flight too. No lane may be running.
  void close(const Failure& failure);

  std::shared_ptr<Operation> in_flight(uint64_t group, const std::string& name);  // Or null.
  Testimony testify(uint64_t group, const std::string& name);
  // These two may be null. The first looks only at those that were submitted `before` that time.
  std::shared_ptr<Operation> oldest_unmatched(bool must_be_awaited, double before);
  std::shared_ptr<Operation> oldest_matched();
  uint64_t progress() const { return progress_; }     // It changes with each result that arrives.
  Sample sample();                                    // With what the ledger knows.
  Journal& journal() { return activity_.journal(); }  // It has a lock of its own.

 private:
  using Key = std::pair<uint64_t, std::string_view>;
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return key.first ^ std::hash<std::string_view>()(key.second);
    }
  };
  static Key key_of(const Operation& operation) { return {operation.group->key(), operation.name}; }

  void claim_names(const Operations& operations);
  uint64_t& calls_of(uint64_t group, uint64_t name_hash);
  void count(const Operation& operation, uint64_t name_hash);
  void give_notice(const Operation& operation, int64_t piece);

  std::mutex mutex_;
  std::condition_variable completed_;
  std::condition_variable noticed_;
  std::map<uint64_t, std::shared_ptr<Operation>> pending_;
  std::unordered_map<Key, std::shared_ptr<Operation>, KeyHash> names_;
  std::vector<Notice> notices_;
  Activity activity_;
  // By group, and by a hash of the name, since names may be new each time.
  std::unordered_map<uint64_t, std::array<uint64_t, 256>> calls_;
  std::atomic<uint64_t> progress_{0};
  std::string last_name_;
  double last_time_ = 0;
  uint64_t next_sequence_ = 0;
  std::optional<Failure> refusal_;
  bool ended_ = false;
};

}  // namespace bps

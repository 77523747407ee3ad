// A rank's operations in flight. This is the state that callers' threads and the lanes share.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "ps_core/data/signature.h"
#include "ps_core/failure.h"

namespace bps {

struct Request {
  std::string name;
  Signature signature;
  // The caller keeps both valid until the operation is done. They are the same, or do not overlap.
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  int64_t priority = 0;  // Higher goes first.
  uint32_t server = 0;   // These two are for a put or a get.
  uint64_t key = 0;
};

struct Operation : Request {
  explicit Operation(Request request) : Request(std::move(request)), bytes(signature.bytes()) {}

  const size_t bytes;
  uint64_t sequence = 0;
  double submitted_at = 0;
  std::atomic<bool> matched{false};  // Every rank has submitted it.
  std::atomic<size_t> lanes_left{1};

  // The ledger writes these under its lock. Anybody may read the failure once it is done.
  std::optional<Failure> failure;
  std::atomic<bool> done{false};
  bool awaited = false;
};

class Ledger {
 public:
  // Throws if the name is in flight, or if the ledger is closed.
  std::shared_ptr<Operation> open(Request request);
  void complete(Operation& operation, std::optional<Failure> failure = std::nullopt);
  bool wait_done(Operation& operation, std::chrono::milliseconds timeout);

  // Refuses new operations from now on. Returns how many collective ones there have been.
  uint64_t close();
  // Fails what is in flight too. No lane may be running.
  void close(const Failure& failure);

  uint64_t collectives() const { return collectives_; }
  std::shared_ptr<Operation> in_flight(const std::string& name);  // Or null.
  std::string last_submitted();
  std::shared_ptr<Operation> oldest_unmatched();

 private:
  std::mutex mutex_;
  std::condition_variable completed_;
  std::map<uint64_t, std::shared_ptr<Operation>> pending_;
  std::unordered_map<std::string_view, std::shared_ptr<Operation>> names_;
  std::string last_name_;
  uint64_t next_sequence_ = 0;
  std::atomic<uint64_t> collectives_{0};
  std::optional<Failure> refusal_;
};

}  // namespace bps

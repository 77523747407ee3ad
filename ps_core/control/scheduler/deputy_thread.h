// Runs a process's Deputy on a thread, "bps-deputy". It belongs to the process, and so outlives its
// Nodes. Any thread may call these methods.
#pragma once

#include <atomic>
#include <thread>

#include "ps_core/control/scheduler/deputy.h"

namespace bps {

class DeputyThread {
 public:
  explicit DeputyThread(Deputy::Options options);
  ~DeputyThread() { stop(); }

  const std::string& address() const { return address_; }
  const std::shared_ptr<SharedJobRecord>& record() const { return record_; }

  // Each Node calls these two. When the last has left, the process is out of the job, and the port
  // closes. If the deputy has ended the job itself, leave() first waits until the others know.
  // After that, enter() returns false, and failure() says how that Node has ended.
  bool enter();
  void leave(const std::optional<Failure>& failure);
  std::optional<Failure> failure();

 private:
  void run();
  void stop();

  std::unique_ptr<Deputy> deputy_;  // Null once the thread has been stopped.
  const std::string address_;
  const std::shared_ptr<SharedJobRecord> record_;
  std::atomic<bool> is_stopping_{false};
  std::mutex mutex_;  // Guards the next two, and is held while the thread is stopped.
  int nodes_ = 0;
  std::optional<Failure> failure_;
  std::thread thread_;
};

}  // namespace bps

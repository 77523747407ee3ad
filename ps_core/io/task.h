// The interface between an I/O thread and the rest of its process: tasks go in, and callbacks come
// out.
#pragma once

#include <memory>

#include "ps_core/ops/operation.h"
#include "ps_core/schedule/layout.h"

namespace bps {

// Any thread may make a task. Once it is posted, it belongs to the I/O thread.
struct IoTask {
  enum Type : uint8_t {
    kSubmit,        // Send the match request of `operation`.
    kTransfer,      // Send this thread's chunks of `operation`, by `plan`.
    kResume,        // More of some operation's input has been supplied.
    kWithdraw,      // Take back the match request of `operation`, if that is still possible.
    kJoin,          // Announce that this rank has called join().
    kChangeServer,  // Apply `change`.
  };
  Type type;
  std::shared_ptr<Operation> operation = nullptr;
  std::shared_ptr<const Plan> plan = nullptr;
  std::shared_ptr<const ServerChange> change = nullptr;
};

// Whoever started an I/O thread. These methods are called on the I/O thread.
class IoThreadOwner {
 public:
  virtual ~IoThreadOwner() = default;
  // All links of the thread work.
  virtual void on_io_thread_connected() = 0;
  // The thread is about to end because of `failure`.
  virtual void on_io_thread_failure(const Failure& failure) = 0;
  virtual void on_broken_link(const BrokenLink& link) = 0;
  // The operation is matched. The owner must post a kTransfer task to each of its I/O threads.
  virtual void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) = 0;
};

}  // namespace bps

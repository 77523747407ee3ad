// An I/O thread runs one endpoint, and owns its poller, buffer pool, links and data-path state.
//
// The I/O threads of a process share only the operation table and the operations in it. So a
// process gets faster on a fast link by having more of them. Other threads reach an I/O thread
// only through its inbox, which a lock guards.
//
// In a job on one machine, waking a thread takes longer than a whole small sum. So a caller that
// waits for an operation may *borrow* the endpoint, and run the same event loop while the I/O
// thread sleeps. The endpoint has one *runner* at a time, and changes hands under the inbox's lock.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "ps_core/endpoint/mesh.h"
#include "ps_core/endpoint/packer.h"
#include "ps_core/io/task.h"
#include "ps_core/ops/operation_table.h"
#include "transports/poller.h"
#include "transports/pool.h"

namespace bps {

class Dispatcher;

class IoThread {
 public:
  // Listens at once, so that address() can go into the roster. The thread begins with start().
  IoThread(IoThreadOwner& owner, OperationTable& operation_table, const VanOptions& options,
           const std::string& listen_address, Lossless lossless);
  ~IoThread() { stop(); }
  const EndpointAddress& address() const { return mesh_->address(); }
  // Any thread may read the counters after start().
  const Traffic& traffic() const { return traffic_; }

  void start(const Topology& topology, uint32_t endpoint);
  // Any thread may call this. The I/O thread takes all of `tasks` before it sends another chunk.
  void post(std::vector<IoTask> tasks);

  // Whether callers can borrow the endpoint. Only its own thread may drive a network's van.
  bool lends() const { return lends_; }
  // Posts a task without waking the thread, for a caller that is about to call work_for().
  void leave(IoTask task);
  // Wakes the thread if tasks have been left for it.
  void wake_for_tasks();
  // Runs the endpoint on the calling thread until `operation` is done, or nothing is left to do,
  // or the timeout has passed. With `may_spin`, it first polls briefly for more work. The I/O
  // thread does the rest, or everything if the endpoint is not to be had. This needs lends().
  void work_for(const Operation& operation, bool may_spin, std::chrono::milliseconds timeout);

  // Returns whether the thread ended within `timeout`. One that is stuck in a library never ends.
  bool ask_to_stop(std::chrono::milliseconds timeout);
  // Waits for the thread's end, and closes the links. No tensor is touched after this.
  void stop();

 private:
  enum class Runner : uint8_t { kThread, kNobody, kCaller };

  // For the endpoint's runner.

  // Hands the inbox's tasks to the dispatcher, and sends chunks. Returns false if the runner must
  // stop instead.
  bool run_tasks();

  // For the I/O thread.

  void run(const Topology& topology, uint32_t endpoint);
  void close_links_when_asked();
  // Returns false if there is work. Otherwise the next post() will wake the thread.
  bool prepare_to_sleep();
  // Lets go of the endpoint, if it is idle or a caller asks for it. Returns whether it did.
  bool let_go(bool is_idle);
  // Sleeps until the endpoint needs this thread, and takes it back.
  void sleep_until_needed();

  // For a caller.

  bool borrow(bool may_ask);
  // Returns whether the endpoint is left idle and armed.
  bool run_borrowed(const Operation& operation, bool may_spin, double deadline);
  void give_back(bool is_idle, std::exception_ptr error);

  IoThreadOwner& owner_;
  OperationTable& operation_table_;
  Lossless lossless_;
  const bool lends_;

  // The endpoint, which only its runner uses.
  Poller poller_;
  Pool pool_;
  Traffic traffic_;
  std::unique_ptr<Mesh> mesh_;
  Dispatcher* dispatcher_ = nullptr;  // It lives in run().
  std::vector<IoTask> tasks_;

  std::atomic<bool> has_caller_{false};  // Only one caller at a time tries to borrow.

  std::mutex mutex_;  // Guards the members of this paragraph.
  std::vector<IoTask> inbox_;
  bool asleep_ = false;
  std::thread::id thread_id_;
  bool stopping_ = false;
  std::condition_variable stop_asked_;
  Runner runner_ = Runner::kThread;
  bool is_asked_for_ = false;  // Whoever does not run the endpoint waits for it.
  // The thread has left a doorbell to a caller, which has not begun another turn since.
  bool has_rung_ = false;
  std::condition_variable handed_over_;
  std::exception_ptr callers_error_;  // The thread throws it, as if it had met it itself.

  std::promise<void> ending_;
  std::future<void> ended_ = ending_.get_future();
  std::thread thread_;
};

}  // namespace bps

#include "ps_core/io/io_thread.h"

#include "ps_core/io/dispatcher.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr std::chrono::milliseconds kLongSleep{10000};
constexpr std::chrono::milliseconds kShortSleep{200};  // While links may yet time out.

// A caller polls for this long after the last message. That outlasts the wake-up of a rank that has
// slept, so ranks that call in a loop all come to poll.
constexpr double kSpinSeconds = 200e-6;
// Ranks make the same call at nearly the same time. For this long, which is about the cost of a
// wake-up, a caller waits for the other ranks' callers before it wakes their I/O threads.
constexpr double kUnannouncedSeconds = 30e-6;
// How long a caller waits for the I/O thread to end its turn and hand the endpoint over.
constexpr std::chrono::milliseconds kLongestTurn{2};
// The turns in which a caller tries to leave the endpoint idle, which saves the thread's wake-up.
constexpr int kLastTurns = 3;
// An RDMA van finds its completions without the poller. So a busy thread makes that system call
// only once in so many turns, for the links' set-up and their ends.
constexpr uint32_t kBusyTurnsBetweenWaits = 32;

}  // namespace

IoThread::IoThread(IoThreadOwner& owner, OperationTable& operation_table, const VanOptions& options,
                   const std::string& listen_address, Lossless lossless)
    : owner_(owner),
      operation_table_(operation_table),
      lossless_(lossless),
      lends_(options.van.empty()),
      mesh_(std::make_unique<Mesh>(poller_, pool_, options, listen_address)) {}

void IoThread::start(const Topology& topology, uint32_t endpoint) {
  traffic_ = Traffic(topology.sites().size());
  thread_ = start_thread("bps-io", [this, &topology, endpoint] {
    try {
      run(topology, endpoint);
    } catch (const Failure& failure) {
      owner_.on_io_thread_failure(failure);
    } catch (const std::exception& error) {
      owner_.on_io_thread_failure(system_failure(topology.member_at(endpoint).name(), error));
    }
    close_links_when_asked();
    ending_.set_value();
  });
}

void IoThread::run(const Topology& topology, uint32_t endpoint) {
  EndpointContext context{topology, endpoint, *mesh_, pool_, operation_table_, lossless_};
  Dispatcher dispatcher(context, owner_);
  mesh_->connect(topology, endpoint, dispatcher, traffic_);
  dispatcher_ = &dispatcher;
  const bool drives_device = mesh_->drives_device();
  for (uint32_t turn = 0; run_tasks(); ++turn) {
    const bool is_connecting = mesh_->watch_connecting();
    const bool idle = !mesh_->progress() && mesh_->arm() && prepare_to_sleep();
    if (lends_ && !is_connecting && let_go(idle)) {
      sleep_until_needed();
    } else if (idle || !drives_device || turn % kBusyTurnsBetweenWaits == 0) {
      const auto sleep = is_connecting ? kShortSleep : kLongSleep;
      poller_.wait(idle ? sleep : std::chrono::milliseconds(0));
    }
  }
}

// A device's library may never return from closing, and only this thread's end is waited for with a
// bound. After a failure the links stay open until then, so that the peers hear the cause first.
void IoThread::close_links_when_asked() {
  if (!mesh_->drives_device()) return;
  std::unique_lock lock(mutex_);
  stop_asked_.wait(lock, [this] { return stopping_; });
  lock.unlock();
  mesh_.reset();
}

bool IoThread::run_tasks() {
  {
    const std::lock_guard lock(mutex_);
    asleep_ = false;
    if (stopping_ || (runner_ == Runner::kCaller && is_asked_for_)) return false;
    has_rung_ = false;
    tasks_.swap(inbox_);
  }
  for (IoTask& task : tasks_) dispatcher_->on_task(std::move(task));
  tasks_.clear();
  dispatcher_->pump();
  return true;
}

bool IoThread::prepare_to_sleep() {
  const std::lock_guard lock(mutex_);
  thread_id_ = std::this_thread::get_id();
  asleep_ = inbox_.empty() && !stopping_;
  return asleep_;
}

bool IoThread::let_go(bool is_idle) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(is_asked_for_, false)) {
    if (is_idle) runner_ = Runner::kNobody;
    return is_idle;
  }
  runner_ = Runner::kCaller;
  lock.unlock();
  handed_over_.notify_all();
  return true;
}

void IoThread::sleep_until_needed() {
  bool has_event = false;
  std::unique_lock lock(mutex_, std::defer_lock);
  for (;; lock.unlock()) {
    has_event = poller_.sleep(kLongSleep);
    lock.lock();
    // A caller finds by itself the work that a doorbell announces, but never looks at a socket.
    if (runner_ != Runner::kCaller || has_event || stopping_) break;
    has_rung_ = true;
  }
  if (runner_ == Runner::kCaller) {
    is_asked_for_ = true;
    handed_over_.wait(lock, [this] { return runner_ != Runner::kCaller; });
  }
  runner_ = Runner::kThread;
  if (callers_error_) std::rethrow_exception(callers_error_);
  lock.unlock();
  if (has_event) poller_.wait(std::chrono::milliseconds(0));
}

void IoThread::work_for(const Operation& operation, bool may_spin,
                        std::chrono::milliseconds timeout) {
  if (has_caller_.exchange(true)) return wake_for_tasks();
  // A caller that may not spin would give a busy endpoint back at its first pause.
  if (borrow(/*may_ask=*/may_spin)) {
    bool is_idle = false;
    std::exception_ptr error;
    try {
      const DefaultFloatingPoint for_the_sums;
      is_idle =
          run_borrowed(operation, may_spin, now() + std::chrono::duration<double>(timeout).count());
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    give_back(is_idle, error);
  } else {
    wake_for_tasks();
  }
  has_caller_ = false;
}

bool IoThread::borrow(bool may_ask) {
  std::unique_lock lock(mutex_);
  if (stopping_ || callers_error_) return false;
  if (runner_ == Runner::kNobody) {
    runner_ = Runner::kCaller;
  } else if (may_ask) {
    is_asked_for_ = true;
    if (!handed_over_.wait_for(lock, kLongestTurn, [this] { return runner_ == Runner::kCaller; })) {
      is_asked_for_ = false;
    }
  }
  return runner_ == Runner::kCaller;
}

bool IoThread::run_borrowed(const Operation& operation, bool may_spin, double deadline) {
  const double began = now();
  double last_work = began;
  for (double time = began; !operation.done && time < deadline;) {
    poller_.hold_back_rings(may_spin && !operation.matched && time - began < kUnannouncedSeconds);
    if (!run_tasks()) break;
    const bool has_worked = mesh_->progress();
    time = now();
    if (has_worked) {
      last_work = time;
    } else if (!may_spin || time - last_work > kSpinSeconds) {
      break;
    }
  }
  poller_.hold_back_rings(false);
  for (int turn = 0; turn < kLastTurns && run_tasks(); ++turn) {
    if (!mesh_->progress() && mesh_->arm()) return true;
  }
  return false;
}

void IoThread::give_back(bool is_idle, std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  callers_error_ = std::move(error);
  const bool was_asked_for = std::exchange(is_asked_for_, false);
  runner_ = was_asked_for ? Runner::kThread : Runner::kNobody;
  const bool may_sleep = asleep_ = is_idle && inbox_.empty() && !has_rung_;
  lock.unlock();
  if (was_asked_for) {
    handed_over_.notify_all();
  } else if (!may_sleep) {
    poller_.wake();
  }
}

void IoThread::leave(IoTask task) {
  const std::lock_guard lock(mutex_);
  inbox_.push_back(std::move(task));
}

void IoThread::wake_for_tasks() {
  std::unique_lock lock(mutex_);
  const bool wake = !inbox_.empty() && std::exchange(asleep_, false);
  lock.unlock();
  if (wake) poller_.wake();
}

void IoThread::post(std::vector<IoTask> tasks) {
  if (tasks.empty()) return;
  std::unique_lock lock(mutex_);
  std::move(tasks.begin(), tasks.end(), std::back_inserter(inbox_));
  // A callback inside Poller::wait may post to its own thread, which then needs no wake-up.
  const bool wake = std::exchange(asleep_, false) && std::this_thread::get_id() != thread_id_;
  lock.unlock();
  if (wake) poller_.wake();
}

bool IoThread::ask_to_stop(std::chrono::milliseconds timeout) {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_asked_.notify_all();
  poller_.wake();
  return !thread_.joinable() || ended_.wait_for(timeout) == std::future_status::ready;
}

void IoThread::stop() {
  ask_to_stop(std::chrono::milliseconds(0));
  if (thread_.joinable()) thread_.join();
  mesh_.reset();
}

}  // namespace bps

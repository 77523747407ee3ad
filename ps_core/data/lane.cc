#include "ps_core/data/lane.h"

#include "ps_core/data/dispatcher.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr std::chrono::milliseconds kLongSleep{10000};
constexpr std::chrono::milliseconds kShortSleep{200};

}  // namespace

Lane::Lane(Owner& owner, Ledger& ledger, const MeshOptions& options)
    : owner_(owner), ledger_(ledger), mesh_(std::make_unique<Mesh>(poller_, pool_, options)) {}

void Lane::start(const Topology& topology, uint32_t endpoint) {
  traffic_ = Traffic(topology.sites().size());
  thread_ = start_thread("bps-lane", [this, &topology, endpoint] {
    try {
      run(topology, endpoint);
    } catch (const Failure& failure) {
      owner_.on_lane_failure(failure);
    } catch (const std::exception& error) {
      owner_.on_lane_failure(system_failure(topology.member_at(endpoint).name(), error));
    }
    ending_.set_value();
  });
}

void Lane::run(const Topology& topology, uint32_t endpoint) {
  Post post{topology, endpoint, *mesh_, pool_, ledger_};
  Dispatcher dispatcher(post, owner_);
  mesh_->connect(topology, endpoint, dispatcher, traffic_);
  std::vector<Task> tasks;
  while (take_tasks(tasks)) {
    for (Task& task : tasks) dispatcher.begin(std::move(task));
    dispatcher.pump();
    const auto sleep = mesh_->watch_connecting() ? kShortSleep : kLongSleep;
    const bool idle = !mesh_->progress() && mesh_->arm() && may_sleep();
    poller_.wait(idle ? sleep : std::chrono::milliseconds(0));
  }
}

bool Lane::take_tasks(std::vector<Task>& tasks) {
  tasks.clear();
  const std::lock_guard lock(mutex_);
  asleep_ = false;
  tasks.swap(inbox_);
  return !stopping_;
}

bool Lane::may_sleep() {
  const std::lock_guard lock(mutex_);
  running_on_ = std::this_thread::get_id();
  asleep_ = inbox_.empty() && !stopping_;
  return asleep_;
}

void Lane::post(std::vector<Task> tasks) {
  if (tasks.empty()) return;
  std::unique_lock lock(mutex_);
  std::move(tasks.begin(), tasks.end(), std::back_inserter(inbox_));
  const bool wake = std::exchange(asleep_, false) && std::this_thread::get_id() != running_on_;
  lock.unlock();
  if (wake) poller_.wake();
}

bool Lane::ask_to_stop(std::chrono::milliseconds timeout) {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  poller_.wake();
  return !thread_.joinable() || ended_.wait_for(timeout) == std::future_status::ready;
}

void Lane::stop() {
  ask_to_stop(std::chrono::milliseconds(0));
  if (thread_.joinable()) thread_.join();
  mesh_.reset();
}

}  // namespace bps

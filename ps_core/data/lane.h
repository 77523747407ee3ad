// One I/O thread and all that it owns. Lanes share no state: a process gets faster on a fast link
// by having more of them. Other threads reach a lane only through its inbox.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "ps_core/data/layout.h"
#include "ps_core/data/ledger.h"
#include "ps_core/data/mesh.h"
#include "transports/poller.h"
#include "transports/pool.h"

namespace bps {

class Lane {
 public:
  // Called on the lane's thread.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void on_lane_connected() = 0;
    virtual void on_lane_failure(const Failure& failure) = 0;
    virtual void on_broken_link(const BrokenLink& link) = 0;
    virtual void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) = 0;
  };

  struct Task {
    enum Step : uint8_t {
      kSubmit,
      kTransfer,  // This lane's part of an operation that has its plan.
      kResume,    // More of an input is there.
      kWithdraw,
      kJoin,
      kChangeServer,
    };
    Step step;
    std::shared_ptr<Operation> operation = nullptr;
    std::shared_ptr<const Plan> plan = nullptr;
    std::shared_ptr<const ServerChange> change = nullptr;
  };

  Lane(Owner& owner, Ledger& ledger, const MeshOptions& options);  // Listens at once.
  ~Lane() { stop(); }
  const LaneAddress& address() const { return mesh_->address(); }
  const Traffic& traffic() const { return traffic_; }  // For any thread, after start().

  void start(const Topology& topology, uint32_t endpoint);
  // From any thread. Tasks that are posted together are seen together.
  void post(std::vector<Task> tasks);
  // Whether the thread has ended by then. One that is stuck in a library never does.
  bool ask_to_stop(std::chrono::milliseconds timeout);
  // After this no tensor is touched, and the links are closed.
  void stop();

 private:
  void run(const Topology& topology, uint32_t endpoint);
  bool take_tasks(std::vector<Task>& tasks);  // False when it is time to stop.
  bool may_sleep();

  Owner& owner_;
  Ledger& ledger_;
  Poller poller_;
  Pool pool_;
  Traffic traffic_;
  std::unique_ptr<Mesh> mesh_;

  std::mutex mutex_;
  std::vector<Task> inbox_;
  bool asleep_ = false;
  std::thread::id running_on_;
  bool stopping_ = false;
  std::promise<void> ending_;
  std::future<void> ended_ = ending_.get_future();
  std::thread thread_;
};

}  // namespace bps

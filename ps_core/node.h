// A process's membership of a job, as a rank or as a server. It has a control thread, which
// answers for the process however busy its Python is, and one or more lanes.
#pragma once

#include <atomic>
#include <functional>

#include "ps_core/control/client.h"
#include "ps_core/control/launcher_pipe.h"
#include "ps_core/control/outcome.h"
#include "ps_core/data/lane.h"

namespace bps {

struct NodeConfig {
  Terms terms;
  Member self;
  Timeouts timeouts;
  ControlAddress scheduler;  // Without an address, this is a job of one rank, with no threads.
  std::string scheduler_name;
  std::vector<std::string> lane_addresses;  // Where each lane listens on the network, or "".
  std::string launcher_pipe;
  DeviceOptions devices;  // For each lane.
  std::string problem;    // Why it cannot take part, if so. It then joins only to say that.
};

class Node final : Lane::Owner {
 public:
  explicit Node(NodeConfig config);
  ~Node() override;

  Outcome& outcome() { return outcome_; }
  // These need the job to have started.
  const Member& self() const { return config_.self; }
  const Topology& topology() const { return *topology_; }
  std::shared_ptr<Operation> submit(Request request);
  bool wait_done(Operation& operation, std::chrono::milliseconds timeout);

  // This rank submits no more. It goes on serving, and the job ends when all ranks have finished.
  void finish();
  // Ends the job for everybody. The message follows this member's name.
  void abandon(const std::string& what_happened);

 private:
  bool alone() const { return client_ == nullptr; }
  void open_lanes();
  void check(const Request& request) const;

  void on_lane_connected() override;
  void on_lane_failure(const Failure& failure) override { report(failure); }
  void on_planned(const std::shared_ptr<Operation>& operation, const Plan& plan) override;

  void report(const Failure& failure);
  void on_control_thread(std::function<void()> errand);
  void run_control();
  void run_errands();
  void on_control(Control type, Reader& reader);
  void start_lanes(uint32_t member);
  void ask_if_abandoned(const Operation& operation);
  void check_for_stall();
  void end(const std::optional<Failure>& failure);

  NodeConfig config_;
  LauncherPipe launcher_;
  Ledger ledger_;
  Outcome outcome_;
  std::unique_ptr<Topology> topology_;
  const Site* site_ = nullptr;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::atomic<size_t> lanes_connecting_{0};

  std::mutex mutex_;
  std::vector<std::function<void()>> errands_;
  static constexpr uint64_t kNobodyFinished = ~uint64_t{0};
  std::atomic<uint64_t> finished_peers_count_{kNobodyFinished};
  std::atomic<double> next_question_{0};
  std::atomic<bool> finishing_{false};

  // The control thread's own.
  std::unique_ptr<ControlClient> client_;
  Roster roster_;
  bool released_ = false;
  std::optional<Failure> reported_;
  double reported_at_ = 0;
  uint64_t stalled_sequence_ = 0;
  double next_stall_report_ = 0;
  std::thread thread_;
};

}  // namespace bps

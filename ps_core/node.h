// A process's part in one generation of a job, as a rank or as a server. It has a control thread,
// which answers for the process however busy its Python is, and one or more lanes.
#pragma once

#include <atomic>
#include <functional>

#include "ps_core/coding/services.h"
#include "ps_core/control/client.h"
#include "ps_core/control/launcher_pipe.h"
#include "ps_core/control/outcome.h"
#include "ps_core/control/stall_watch.h"
#include "ps_core/data/lane.h"
#include "ps_core/watch/recorder.h"

namespace bps {

struct NodeConfig {
  Application application;
  Timeouts timeouts;
  ControlAddress scheduler;  // Without an address, this is a job of one rank, with no threads.
  std::string scheduler_name;
  std::vector<std::string> lane_addresses;  // Where each lane listens on the network, or "".
  std::string launcher_pipe;
  DeviceOptions devices;  // For each lane.
  std::string facts;      // These two are for samples.
  std::vector<std::string> counter_files;
};

class Node final : Lane::Owner {
 public:
  explicit Node(NodeConfig config);
  ~Node() override;

  Outcome& outcome() { return outcome_; }
  // These need the job to have started.
  const Member& self() const { return config_.application.member; }
  const Topology& topology() const { return *topology_; }
  const std::shared_ptr<const Group>& whole_job() const { return whole_job_; }
  Operations submit(std::vector<Request> requests);  // All or none.
  // So much of an input is there now. It is offered to the other ranks with the first call.
  void supply(const std::shared_ptr<Operation>& operation, size_t bytes);
  // It ends soon after this: as withdrawn, unless all ranks have submitted it already.
  void withdraw(const std::shared_ptr<Operation>& operation);
  // With `would_yield`, the operation is marked as crossed if it waits in vain.
  bool wait_done(Operation& operation, std::chrono::milliseconds timeout, bool would_yield = false);
  Ledger& ledger() { return ledger_; }

  // As Recorder::start. The servers record for as long as any rank does.
  std::string record(const std::string& folder, uint64_t first_step, uint64_t end_step);
  void stop_recording();
  bool wait_recorded(std::chrono::milliseconds timeout) { return recorder_.wait_written(timeout); }

  // This rank submits no more. It goes on serving, and the job ends when all ranks have finished.
  void finish();
  // The same, but this rank may join the next generation.
  void suspend();
  bool has_newcomers() const { return has_newcomers_; }  // Workers wait to join an elastic job.
  std::string cause_of_recess();                         // Empty if all have suspended.
  // Ends the job for everybody, unless that can do without this member. The message follows this
  // member's name.
  void abandon(const std::string& what_happened);

 private:
  static constexpr std::chrono::milliseconds kDiskPatience{2000};

  bool alone() const { return client_ == nullptr; }
  void open_lanes();
  void adopt(Topology topology);
  size_t lane_of(const Operation& operation) const;
  void post_to_all(const Lane::Task& task);
  static Plan own_plan(const Operation& operation);
  void run_alone(Operation& operation);
  void work_alone(Operation& operation);

  void on_lane_connected() override;
  void on_lane_failure(const Failure& failure) override { report(failure); }
  void on_broken_link(const BrokenLink& link) override;
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override;

  void report(const Failure& failure);
  void on_control_thread(std::function<void()> errand);
  void run_control();
  void run_errands();
  void on_control(Control type, Reader& reader);
  void start_lanes(uint32_t seat);
  void change_server(ServerChange change);
  void watch_stalls();
  Identity identity() const;
  Sample sample(bool with_kernel_figures);
  void record_for_ranks(const std::string& folder);
  void ask_the_time();
  void note_the_time(Reader& reader);
  void stop_lanes(const std::string& cause, double patience);
  [[noreturn]] void exit_at_once(const std::string& message);
  void begin_recess(const std::string& cause);
  void end(const std::optional<Failure>& failure);

  NodeConfig config_;
  LauncherPipe launcher_;
  Ledger ledger_;
  StallWatch stalls_{ledger_, config_.timeouts};
  Outcome outcome_;
  std::unique_ptr<Topology> topology_;
  std::shared_ptr<const Group> whole_job_;
  const Site* site_ = nullptr;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::atomic<size_t> lanes_connecting_{0};

  // For groups of one rank, whose operations run on the caller's thread.
  std::mutex alone_mutex_;
  Pool alone_pool_;
  Services alone_services_{alone_pool_};

  std::mutex mutex_;
  std::vector<std::function<void()>> errands_;
  std::string cause_of_recess_;
  std::atomic<bool> finishing_{false};
  std::atomic<bool> has_newcomers_{false};

  // The control thread's own.
  std::unique_ptr<ControlClient> client_;
  Roster roster_;
  bool released_ = false;
  std::optional<Failure> reported_;
  double reported_at_ = 0;
  double next_sign_of_life_ = 0;
  double next_clock_ = 0;
  int quick_clocks_ = 0;
  std::thread thread_;

  Recorder recorder_{ledger_.journal()};  // Its thread uses the rest, so it ends first.
};

}  // namespace bps

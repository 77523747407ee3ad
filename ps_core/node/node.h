// A process's part in one generation of a job, as a rank or as a server.
//
// A Node starts a control thread, which talks to the scheduler however busy Python is, and one or
// more I/O threads, which move the tensors. Python's threads call the public methods.
// node_control.cc has the control thread's code, and the comments below say which state it owns.
// node_tables.cc has all that concerns tables.
#pragma once

#include <atomic>
#include <functional>

#include "ps_core/coding/chunk_handlers.h"
#include "ps_core/control/client/client.h"
#include "ps_core/control/client/launcher_pipe.h"
#include "ps_core/control/client/stall_watch.h"
#include "ps_core/control/outcome.h"
#include "ps_core/control/scheduler/deputy_thread.h"
#include "ps_core/io/io_thread.h"
#include "ps_core/tables/client.h"
#include "ps_core/tables/holder_threads.h"
#include "ps_core/telemetry/recorder.h"

namespace bps {

struct NodeConfig {
  Registration registration;
  Timeouts timeouts;
  // Without an address, this is a job of one rank, which starts no threads.
  ControlAddress scheduler;
  std::string scheduler_name;
  // Where each I/O thread listens on the network, or "".
  std::vector<std::string> listen_addresses;
  std::string launcher_pipe;
  DeviceOptions devices;  // For each I/O thread.
  std::string facts;      // This and `counter_files` go into samples.
  std::vector<std::string> counter_files;
  Lossless lossless = Lossless::kAuto;
  std::shared_ptr<HolderThreads> holders;
  std::shared_ptr<DeputyThread> deputy;  // Null in a job on one machine.
};

class Node final : IoThreadOwner {
 public:
  explicit Node(NodeConfig config);
  ~Node() override;

  Outcome& outcome() { return outcome_; }
  const std::shared_ptr<DeputyThread>& deputy() const { return config_.deputy; }
  // The next methods need the job to have started.
  const Member& self() const { return config_.registration.member; }
  const Topology& topology() const { return *topology_; }
  const std::shared_ptr<const Group>& whole_job() const { return whole_job_; }
  // Says that this memory stays mapped for as long as the node lives, and that tensors will lie in
  // it. An RDMA van can then register it once, and need not copy them. Only the first call counts.
  void keep_tensors_in(std::byte* memory, size_t bytes);
  // Submits all requests, or throws and submits none. `blocks` says that the caller goes straight
  // on to wait_done(), in which it may do the work itself.
  Operations submit(std::vector<Request> requests, bool blocks);
  // Says that the first `bytes` of an input that comes in pieces are there. The first call sends
  // the match request.
  void supply(const std::shared_ptr<Operation>& operation, size_t bytes);
  // Makes the operation end soon. It ends as withdrawn, unless all ranks have submitted it already.
  void withdraw(const std::shared_ptr<Operation>& operation);
  // Returns false at the timeout. With `would_yield`, the scheduler is then asked whether a missing
  // rank is blocked elsewhere, and if so the operation is marked as deadlocked.
  bool wait_done(Operation& operation, std::chrono::milliseconds timeout, bool would_yield = false);
  OperationTable& operation_table() { return operation_table_; }

  // Asks the scheduler to start the job's holders. tables() then hears where they are.
  void want_holders();
  TableClient& tables() { return tables_; }
  const std::shared_ptr<HolderThreads>& holders() const { return config_.holders; }
  // Asks the ranks to move this process's rows elsewhere.
  void leave_tables();

  // Starts a recording as Recorder::start() does. The servers record for as long as any rank does.
  std::string record(const std::string& folder, uint64_t first_step, uint64_t end_step);
  void stop_recording();
  bool wait_recorded(std::chrono::milliseconds timeout) { return recorder_.wait_written(timeout); }

  // Says that this rank submits no more. It goes on summing for the others, and the job ends when
  // all ranks have finished.
  void finish();
  // Does the same, but this rank may enter the next generation.
  void suspend();
  // Whether new workers wait to enter this elastic job.
  bool has_newcomers() const { return has_newcomers_; }
  bool has_finished_peer() const { return stalls_.has_finished_peer(); }  // Or a suspended one.
  std::string regrouping_cause();  // Empty if all ranks have suspended.
  // Fails the job for everybody, unless the job can do without this member. The message is this
  // member's name, followed by `what_happened`.
  void abandon(const std::string& what_happened);
  // Has the next submission tell the launcher that the script exchanges through this job.
  void announce_next_exchange() { announces_exchange_ = true; }

 private:
  static constexpr std::chrono::milliseconds kDiskTimeout{2000};

  bool is_single_rank_job() const { return client_ == nullptr; }
  void open_io_threads();
  void adopt(Topology topology);
  bool callers_can_work() const { return !io_threads_.empty() && io_threads_[0]->lends(); }
  size_t io_thread_of(const Operation& operation) const;
  void post_to_all(const IoTask& task);
  static Plan own_plan(const Operation& operation);
  void run_alone(Operation& operation);
  void compute_alone(Operation& operation);
  // Fails the operations and the calls on tables, also later ones. No I/O thread may be running.
  void fail_all_calls(const Failure& failure);

  // The I/O threads call these four.
  void on_io_thread_connected() override;
  void on_io_thread_failure(const Failure& failure) override { report(failure); }
  void on_broken_link(const BrokenLink& link) override;
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override;

  // Any thread may call these three.
  void on_unreachable_holder(const std::string& process, const std::string& reason);
  void report(const Failure& failure);
  void on_control_thread(std::function<void()> task);
  // The rest runs on the control thread, except that the recorder's thread also takes samples, and
  // a caller of record() asks for the identity.
  void run_control();
  void run_tasks();
  void on_control(Control type, Reader& reader);
  void start_io_threads(Briefing briefing);
  void change_server(ServerChange change);
  void hold_tables(uint64_t generation);
  void open_tables();
  void end_as_the_last_node_did();
  void watch_stalls();
  Identity identity() const;
  Sample sample(bool with_kernel_figures);
  void record_for_ranks(const std::string& folder);
  void request_scheduler_time();
  void on_scheduler_time(Reader& reader);
  void stop_threads(const std::string& cause, double timeout);
  [[noreturn]] void exit_at_once(const std::string& message);
  void begin_regrouping(const std::string& cause);
  void end(const std::optional<Failure>& failure);

  NodeConfig config_;
  LauncherPipe launcher_;
  std::atomic<bool> announces_exchange_{false};
  Slab tensor_memory_{};
  std::atomic<const Slab*> tensor_slab_{nullptr};  // Null, or the member above.
  OperationTable operation_table_;
  StallWatch stalls_{operation_table_, config_.timeouts};
  Outcome outcome_;
  std::unique_ptr<Topology> topology_;
  std::shared_ptr<const Group> whole_job_;
  const Site* site_ = nullptr;
  std::vector<std::unique_ptr<IoThread>> io_threads_;
  std::atomic<size_t> io_threads_connecting_{0};
  bool callers_may_spin_ = false;

  // For groups of one rank, whose operations run on the caller's thread.
  std::mutex single_rank_mutex_;
  Pool single_rank_pool_;
  ChunkHandlers single_rank_handlers_{single_rank_pool_};

  // The mutex guards the control thread's queue of tasks, and the cause of a regrouping.
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  std::string regrouping_cause_;
  std::atomic<bool> finishing_{false};
  std::atomic<bool> is_being_destroyed_{false};
  std::atomic<bool> has_newcomers_{false};

  // The control thread owns these.
  std::unique_ptr<ControlClient> client_;
  bool released_ = false;
  std::optional<uint64_t> holds_for_;  // The generation whose tables it was last asked to hold.
  std::string servers_recording_;      // The folder that a server was last told to record in.
  // The first failure seen here, which the scheduler has been sent.
  std::optional<Failure> reported_;
  double reported_at_ = 0;
  double next_sign_of_life_ = 0;
  double next_clock_reading_ = 0;
  int clock_readings_left_ = 0;
  std::thread thread_;

  TableClient tables_{
      [this](const auto& process, const auto& reason) { on_unreachable_holder(process, reason); },
      [this](const Failure& failure) {
        if (!is_single_rank_job()) report(failure);
      }};

  // The recorder's thread uses the other members, so the recorder must be destroyed first.
  Recorder recorder_{operation_table_.journal()};
};

}  // namespace bps

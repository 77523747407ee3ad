#include "ps_core/node/node.h"

#include <unistd.h>

#include "ps_core/exchange/encoded_chunks.h"
#include "ps_core/match/match_client.h"
#include "ps_core/telemetry/process.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

using Stage = Outcome::Stage;

// How long a role that cannot take part tries to tell the scheduler so.
constexpr double kProblemReportSeconds = 5;
// A recording begins with this many readings of the scheduler's clock. The one with the shortest
// round trip counts.
constexpr int kFirstClockReadings = 16;

}  // namespace

Node::Node(NodeConfig config) : config_(std::move(config)), launcher_(config_.launcher_pipe) {
  Registration& registration = config_.registration;
  if (config_.facts.size() > kMaxFactBytes) config_.facts.clear();
  if (config_.scheduler.address.empty()) {
    registration.member.rank = registration.member.worker_id = 0;
    registration.member.addresses.resize(1);
    adopt({Roster{0, {registration.member}}, true});
    launcher_.tell_registering(registration.member.local_rank);
    outcome_.reach(Stage::kRunning);
    return;
  }
  open_io_threads();
  if (!registration.problem.empty()) {
    config_.timeouts.start = std::min(config_.timeouts.start, kProblemReportSeconds);
  }
  ControlClient::Options options{config_.scheduler, config_.scheduler_name, config_.timeouts};
  if (config_.deputy != nullptr) {
    options.deputy = registration.member.deputy = config_.deputy->address();
    options.record = config_.deputy->record();
  }
  client_ = std::make_unique<ControlClient>(
      std::move(options), Control::kRegister, Writer(kProtocolVersion, registration),
      [this](Control type, Reader& reader) { on_control(type, reader); });
  launcher_.tell_registering(registration.member.local_rank);
  if (config_.deputy != nullptr && !config_.deputy->enter()) {
    on_control_thread([this] { end_as_the_last_node_did(); });
  }
  thread_ = start_thread("bps-control", [this] { run_control(); });
}

void Node::open_io_threads() {
  Registration& registration = config_.registration;
  if (!registration.problem.empty()) return;
  try {
    for (const std::string& address : config_.listen_addresses) {
      const VanOptions options{
          address.empty() ? "" : registration.job.van, config_.timeouts.peer,
          config_.devices.for_thread(io_threads_.size(), config_.listen_addresses.size()),
          config_.scheduler.security};
      io_threads_.push_back(std::make_unique<IoThread>(static_cast<IoThreadOwner&>(*this),
                                                       operation_table_, options, address,
                                                       config_.lossless));
      registration.member.addresses.push_back(io_threads_.back()->address());
    }
  } catch (const VanError& error) {
    if (io_threads_.empty()) {
      registration.problem = error.what();
      return;
    }
    // The device ran short of a resource. Keep half of the threads, since their links will need
    // some of it too.
    io_threads_.resize((io_threads_.size() + 1) / 2);
    registration.member.addresses.resize(io_threads_.size());
    log(Level::kWarning, "This role goes on with " + std::to_string(io_threads_.size()) +
                             " of its " + std::to_string(config_.listen_addresses.size()) +
                             " I/O threads. " + error.what());
  }
}

Node::~Node() {
  if (is_single_rank_job()) return;
  is_being_destroyed_ = true;
  abandon("left without shutting down.");
  thread_.join();
}

void Node::adopt(Topology topology) {
  topology_ = std::make_unique<Topology>(std::move(topology));
  whole_job_ = std::make_shared<Group>(*topology_);
}

size_t Node::io_thread_of(const Operation& operation) const {
  return site_->io_thread(stripe_of(*topology_, operation));
}

void Node::post_to_all(const IoTask& task) {
  for (uint32_t i = 0; i < site_->io_thread_count; ++i) io_threads_[i]->post({task});
}

// Makes the plan of an operation that needs no match. The top bit keeps its id apart from those
// that matchers give.
Plan Node::own_plan(const Operation& operation) {
  Plan plan;
  plan.id = uint64_t{1} << 63 | static_cast<uint64_t>(operation.rank) << 40 | operation.sequence;
  plan.priority = operation.priority;
  plan.sequence = operation.sequence;
  return plan;
}

void Node::keep_tensors_in(std::byte* memory, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t skipped = -reinterpret_cast<uintptr_t>(memory) % page;
  if (tensor_slab_ != nullptr || bytes < skipped + page) return;
  tensor_memory_ = {memory + skipped, (bytes - skipped) / page * page, /*holds_tensors=*/true};
  tensor_slab_ = &tensor_memory_;
}

Operations Node::submit(std::vector<Request> requests, bool blocks) {
  Operations operations;
  operations.reserve(requests.size());
  for (Request& request : requests) {
    request.slab = tensor_slab_;
    operations.push_back(std::make_shared<Operation>(std::move(request), *topology_, self().rank));
  }
  operation_table_.open(operations);
  if (announces_exchange_ && announces_exchange_.exchange(false)) launcher_.tell_exchanging();
  std::vector<std::vector<IoTask>> tasks(io_threads_.size());
  for (const auto& operation : operations) {
    if (operation->supplied < operation->bytes) continue;
    if (operation->group->size() == 1) {
      run_alone(*operation);
      continue;
    }
    if (operation->signature.kind == Kind::kAccess) {
      on_planned(operation, own_plan(*operation));
      continue;
    }
    if (operation->signature.kind == Kind::kJoin) post_to_all({IoTask::kJoin});
    const size_t io_thread = io_thread_of(*operation);
    if (blocks && operations.size() == 1 && callers_can_work()) {
      io_threads_[io_thread]->leave({IoTask::kSubmit, operation});
    } else {
      tasks[io_thread].push_back({IoTask::kSubmit, operation});
    }
  }
  for (size_t i = 0; i < tasks.size(); ++i) io_threads_[i]->post(std::move(tasks[i]));
  return operations;
}

void Node::supply(const std::shared_ptr<Operation>& operation, size_t bytes) {
  bytes = std::min(operation->on_the_wire(bytes), operation->bytes);
  if (bytes <= operation->supplied || operation->done) return;
  const bool first = operation->supplied.exchange(bytes) == 0;
  if (operation->group->size() == 1) {
    if (bytes == operation->bytes) run_alone(*operation);
  } else if (first) {
    io_threads_[io_thread_of(*operation)]->post({{IoTask::kSubmit, operation}});
  } else if (operation->matched) {
    post_to_all({IoTask::kResume});
  }
}

void Node::run_alone(Operation& operation) {
  operation.matched = true;
  try {
    compute_alone(operation);
  } catch (const Failure& failure) {
    return operation_table_.complete(operation, failure);
  } catch (const std::exception& error) {
    return operation_table_.complete(operation, system_failure(self().name(), error));
  }
  operation_table_.complete(operation);
}

void Node::compute_alone(Operation& operation) {
  operation.make_room(operation.own_blocks());
  if (operation.spec.service != Service::kNone) {
    const std::lock_guard lock(single_rank_mutex_);
    serve_alone(operation, single_rank_handlers_);
  } else {
    std::vector<std::byte> rounded(operation.wire ? operation.bytes : 0);
    std::byte* sent = operation.wire ? rounded.data() : operation.output;
    operation.read_input(0, operation.bytes, sent);
    operation.write_output(0, operation.bytes, sent);
  }
}

void Node::withdraw(const std::shared_ptr<Operation>& operation) {
  if (operation->matched || operation->group->size() == 1) return;
  operation->unwanted = true;
  io_threads_[io_thread_of(*operation)]->post({{IoTask::kWithdraw, operation}});
}

void Node::on_planned(const std::shared_ptr<Operation>& operation, Plan plan) {
  operation_table_.note_plan(*operation, plan.id);
  operation->io_threads_left = site_->io_thread_count;
  post_to_all({IoTask::kTransfer, operation, std::make_shared<Plan>(std::move(plan))});
}

bool Node::wait_done(Operation& operation, std::chrono::milliseconds timeout, bool would_yield) {
  if (timeout.count() != 0 && callers_can_work() && operation_table_.begin_wait(operation)) {
    io_threads_[io_thread_of(operation)]->work_for(operation, callers_may_spin_, timeout);
  }
  if (operation_table_.wait_done(operation, timeout)) return true;
  if (is_single_rank_job() || !would_yield) return false;
  if (auto stall = stalls_.check_deadlock(operation)) {
    on_control_thread(
        [this, asked = std::move(*stall)] { client_->send(Control::kStalled, asked); });
  }
  return false;
}

Identity Node::identity() const {
  if (topology_ == nullptr) return {0, 0, self().is_server, -1, 0, 0, 0, config_.facts};
  return {topology_->job(),
          topology_->generation(),
          self().is_server,
          self().rank,
          topology_->site_of(self().roster_index(topology_->ranks())),
          topology_->ranks(),
          topology_->hosts(),
          config_.facts};
}

Sample Node::sample(bool with_kernel_figures) {
  Sample sample = operation_table_.sample();
  for (const auto& io_thread : io_threads_) io_thread->traffic().add_to(sample);
  sample.sent_for_tables = config_.holders->traffic().sent;
  sample.received_for_tables = config_.holders->traffic().received;
  if (!with_kernel_figures) return sample;
  add_kernel_figures(sample, config_.counter_files);
  sample.tables = config_.holders->uses();
  return sample;
}

std::string Node::record(const std::string& folder, uint64_t first_step, uint64_t end_step) {
  const auto tell_servers = [this, folder](bool is_open) {
    if (is_single_rank_job() || self().is_server) return;
    on_control_thread(
        [this, told = is_open ? folder : ""] { client_->send(Control::kRecord, told); });
  };
  std::string path =
      recorder_.start(folder, identity(), first_step, end_step,
                      {[this](bool in_full) { return sample(in_full); }, tell_servers});
  if (!is_single_rank_job()) {
    on_control_thread([this] {
      clock_readings_left_ = kFirstClockReadings;
      next_clock_reading_ = 0;
    });
  }
  return path;
}

void Node::stop_recording() {
  recorder_.stop();
  recorder_.wait_written(kDiskTimeout);
}

void Node::finish() {
  if (finishing_.exchange(true)) return;
  stop_recording();
  operation_table_.close();
  if (!is_single_rank_job())
    return on_control_thread([this] { client_->send(Control::kFinished); });
  fail_all_calls(job_has_shut_down());
  outcome_.end(std::nullopt);
}

void Node::fail_all_calls(const Failure& failure) {
  tables_.close(failure);
  operation_table_.close(failure);
}

void Node::suspend() {
  if (is_single_rank_job()) return finish();
  stop_recording();
  operation_table_.close();
  on_control_thread([this] { client_->send(Control::kSuspended); });
}

std::string Node::regrouping_cause() {
  const std::lock_guard lock(mutex_);
  return regrouping_cause_;
}

void Node::abandon(const std::string& what_happened) {
  if (is_single_rank_job()) return finish();
  on_control_thread([this, text = what_happened.substr(0, kMaxTextBytes)] {
    if (!reported_) launcher_.tell_abandoning();
    report({Cause::kPeerLost, self().name() + " " + text});
  });
}

void Node::report(const Failure& failure) {
  on_control_thread([this, failure] {
    if (reported_) return;
    reported_ = failure;
    reported_at_ = now();
    client_->send(failure);
  });
}

// The scheduler probes both ends, to find out which is at fault.
void Node::on_broken_link(const BrokenLink& link) {
  on_control_thread([this, broken = link]() mutable {
    broken.reason.resize(std::min(broken.reason.size(), kMaxTextBytes));
    client_->send(Control::kBrokenLink, broken);
  });
}

void Node::on_io_thread_connected() {
  if (--io_threads_connecting_ == 0) on_control_thread([this] { client_->send(Control::kReady); });
}

void Node::on_control_thread(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  client_->wake();
}

}  // namespace bps

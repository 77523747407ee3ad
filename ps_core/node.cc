#include "ps_core/node.h"

#include "ps_core/data/bidder.h"
#include "ps_core/data/parcels.h"
#include "ps_core/thread.h"
#include "ps_core/watch/process.h"
#include "transports/log.h"

namespace bps {
namespace {

using Stage = Outcome::Stage;

// How long a role that cannot take part tries to tell the scheduler so.
constexpr double kProblemPatienceSeconds = 5;
// A recording begins with so many readings of the scheduler's clock, of which the quickest counts.
constexpr int kFirstClocks = 16;

}  // namespace

Node::Node(NodeConfig config) : config_(std::move(config)), launcher_(config_.launcher_pipe) {
  if (config_.facts.size() > kMostFactBytes) config_.facts.clear();
  if (config_.scheduler.address.empty()) {
    config_.application.member.rank = config_.application.member.worker_id = 0;
    config_.application.member.lanes.resize(1);
    adopt({Roster{0, {config_.application.member}}, true});
    outcome_.reach(Stage::kRunning);
    return;
  }
  open_lanes();
  if (!config_.application.problem.empty()) {
    config_.timeouts.start = std::min(config_.timeouts.start, kProblemPatienceSeconds);
  }
  client_ = std::make_unique<ControlClient>(
      config_.scheduler, config_.scheduler_name, config_.timeouts, Control::kJoin,
      Writer(kProtocolVersion, config_.application),
      [this](Control type, Reader& reader) { on_control(type, reader); });
  launcher_.tell_joining(config_.application.member.local_rank);
  thread_ = start_thread("bps-control", [this] { run_control(); });
}

void Node::open_lanes() {
  if (!config_.application.problem.empty()) return;
  try {
    for (const std::string& address : config_.lane_addresses) {
      const MeshOptions options{config_.application.terms.van, address, config_.timeouts.peer,
                                config_.devices, config_.scheduler.key};
      lanes_.push_back(std::make_unique<Lane>(static_cast<Lane::Owner&>(*this), ledger_, options));
      config_.application.member.lanes.push_back(lanes_.back()->address());
    }
  } catch (const VanError& error) {
    if (lanes_.empty()) {
      config_.application.problem = error.what();
      return;
    }
    // The device ran short of something, and the links will need some of it too.
    lanes_.resize((lanes_.size() + 1) / 2);
    config_.application.member.lanes.resize(lanes_.size());
    log(Level::kWarning, "This role goes on with " + std::to_string(lanes_.size()) + " of its " +
                             std::to_string(config_.lane_addresses.size()) + " I/O threads. " +
                             error.what());
  }
}

Node::~Node() {
  if (alone()) return;
  abandon("left without shutting down.");
  thread_.join();
}

void Node::adopt(Topology topology) {
  topology_ = std::make_unique<Topology>(std::move(topology));
  whole_job_ = std::make_shared<Group>(*topology_);
}

size_t Node::lane_of(const Operation& operation) const {
  return is_for_store(operation.signature.kind) ? operation.key % site_->lanes
                                                : site_->lane(stripe_of(*topology_, operation));
}

void Node::post_to_all(const Lane::Task& task) {
  for (uint32_t lane = 0; lane < site_->lanes; ++lane) lanes_[lane]->post({task});
}

// It needs no match. The top bit keeps its id apart from those that matchers give.
Plan Node::own_plan(const Operation& operation) {
  Plan plan;
  plan.id = uint64_t{1} << 63 | static_cast<uint64_t>(operation.rank) << 40 | operation.sequence;
  plan.priority = operation.priority;
  plan.sequence = operation.sequence;
  return plan;
}

Operations Node::submit(std::vector<Request> requests) {
  Operations operations;
  operations.reserve(requests.size());
  for (Request& request : requests) {
    operations.push_back(std::make_shared<Operation>(std::move(request), *topology_, self().rank));
  }
  ledger_.open(operations);
  std::vector<std::vector<Lane::Task>> tasks(lanes_.size());
  for (const auto& operation : operations) {
    if (operation->supplied < operation->bytes) continue;
    if (!is_for_store(operation->signature.kind) && operation->group->size() == 1) {
      run_alone(*operation);
      continue;
    }
    if (operation->signature.kind == Kind::kAccess) {
      on_planned(operation, own_plan(*operation));
      continue;
    }
    if (operation->signature.kind == Kind::kJoin) post_to_all({Lane::Task::kJoin});
    tasks[lane_of(*operation)].push_back({Lane::Task::kSubmit, operation});
  }
  for (size_t lane = 0; lane < tasks.size(); ++lane) lanes_[lane]->post(std::move(tasks[lane]));
  return operations;
}

void Node::supply(const std::shared_ptr<Operation>& operation, size_t bytes) {
  bytes = std::min(operation->on_the_wire(bytes), operation->bytes);
  if (bytes <= operation->supplied || operation->done) return;
  const bool first = operation->supplied.exchange(bytes) == 0;
  if (operation->group->size() == 1) {
    if (bytes == operation->bytes) run_alone(*operation);
  } else if (first) {
    lanes_[lane_of(*operation)]->post({{Lane::Task::kSubmit, operation}});
  } else if (operation->matched) {
    post_to_all({Lane::Task::kResume});
  }
}

void Node::run_alone(Operation& operation) {
  operation.matched = true;
  try {
    work_alone(operation);
  } catch (const Failure& failure) {
    return ledger_.complete(operation, failure);
  } catch (const std::exception& error) {
    return ledger_.complete(operation, system_failure(self().name(), error));
  }
  ledger_.complete(operation);
}

void Node::work_alone(Operation& operation) {
  operation.make_room(operation.own_blocks());
  if (operation.recipe.service != Service::kNone) {
    const std::lock_guard lock(alone_mutex_);
    serve_alone(operation, alone_services_);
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
  lanes_[lane_of(*operation)]->post({{Lane::Task::kWithdraw, operation}});
}

void Node::on_planned(const std::shared_ptr<Operation>& operation, Plan plan) {
  ledger_.note_plan(*operation, plan.id);
  operation->lanes_left = site_->lanes;
  post_to_all({Lane::Task::kTransfer, operation, std::make_shared<Plan>(std::move(plan))});
}

bool Node::wait_done(Operation& operation, std::chrono::milliseconds timeout, bool would_yield) {
  if (ledger_.wait_done(operation, timeout)) return true;
  if (alone() || !would_yield) return false;
  if (auto stall = stalls_.check_crossing(operation)) {
    on_control_thread(
        [this, asked = std::move(*stall)] { client_->send(Control::kStalled, asked); });
  }
  return false;
}

Identity Node::identity() const {
  const auto seat =
      static_cast<uint32_t>(self().rank) + (self().is_server ? topology_->ranks() : 0);
  return {topology_->job(),         topology_->generation(), self().is_server,   self().rank,
          topology_->site_of(seat), topology_->ranks(),      topology_->hosts(), config_.facts};
}

Sample Node::sample(bool with_kernel_figures) {
  Sample sample = ledger_.sample();
  for (const auto& lane : lanes_) lane->traffic().add_to(sample.traffic);
  if (with_kernel_figures) add_kernel_figures(sample, config_.counter_files);
  return sample;
}

std::string Node::record(const std::string& folder, uint64_t first_step, uint64_t end_step) {
  const auto tell_servers = [this, folder](bool is_open) {
    if (alone() || self().is_server) return;
    on_control_thread(
        [this, told = is_open ? folder : ""] { client_->send(Control::kRecord, told); });
  };
  std::string path =
      recorder_.start(folder, identity(), first_step, end_step,
                      {[this](bool in_full) { return sample(in_full); }, tell_servers});
  if (!alone()) {
    on_control_thread([this] {
      quick_clocks_ = kFirstClocks;
      next_clock_ = 0;
    });
  }
  return path;
}

void Node::stop_recording() {
  recorder_.stop();
  recorder_.wait_written(kDiskPatience);
}

void Node::finish() {
  if (finishing_.exchange(true)) return;
  stop_recording();
  ledger_.close();
  if (!alone()) return on_control_thread([this] { client_->send(Control::kFinished); });
  ledger_.close(Failure(Cause::kUsage, "The job has shut down."));
  outcome_.end(std::nullopt);
}

void Node::suspend() {
  if (alone()) return finish();
  stop_recording();
  ledger_.close();
  on_control_thread([this] { client_->send(Control::kSuspended); });
}

std::string Node::cause_of_recess() {
  const std::lock_guard lock(mutex_);
  return cause_of_recess_;
}

void Node::abandon(const std::string& what_happened) {
  if (alone()) return finish();
  on_control_thread([this, text = what_happened.substr(0, kMaxTextBytes)] {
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

// The scheduler finds out whose fault it is.
void Node::on_broken_link(const BrokenLink& link) {
  on_control_thread([this, broken = link]() mutable {
    broken.reason.resize(std::min(broken.reason.size(), kMaxTextBytes));
    client_->send(Control::kBrokenLink, broken);
  });
}

void Node::on_lane_connected() {
  if (--lanes_connecting_ == 0) on_control_thread([this] { client_->send(Control::kReady); });
}

void Node::on_control_thread(std::function<void()> errand) {
  const std::lock_guard lock(mutex_);
  errands_.push_back(std::move(errand));
  client_->wake();
}

}  // namespace bps

#include "ps_core/node.h"

#include "ps_core/control/stall_inquiry.h"
#include "ps_core/data/matcher.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kMaxMessageBytes = 2000;
// How long a failure that was seen here waits for the scheduler to name the first one.
constexpr double kVerdictSeconds = 2;
// How long a role that cannot take part tries to tell the scheduler so.
constexpr double kProblemPatienceSeconds = 5;

[[noreturn]] void refuse(const Request& request, const std::string& problem) {
  throw Failure(Cause::kUsage, quoted(request.name.substr(0, kMaxNameBytes / 16)) + " " + problem);
}

}  // namespace

Node::Node(NodeConfig config) : config_(std::move(config)), launcher_(config_.launcher_pipe) {
  if (config_.scheduler.address.empty()) {
    config_.self.rank = config_.self.worker_id = 0;
    config_.self.lanes.resize(1);
    topology_ = std::make_unique<Topology>(Roster{0, {config_.self}}, true);
    outcome_.start();
    return;
  }
  open_lanes();
  if (!config_.problem.empty()) {
    config_.timeouts.start = std::min(config_.timeouts.start, kProblemPatienceSeconds);
  }
  client_ = std::make_unique<ControlClient>(
      config_.scheduler, config_.scheduler_name, config_.timeouts, Control::kJoin,
      Writer(kProtocolVersion, config_.terms, config_.self, config_.timeouts.peer, config_.problem),
      [this](Control type, Reader& reader) { on_control(type, reader); });
  launcher_.tell_joining(config_.self.local_rank);
  thread_ = start_thread("bps-control", [this] { run_control(); });
}

void Node::open_lanes() {
  if (!config_.problem.empty()) return;
  try {
    for (const std::string& address : config_.lane_addresses) {
      const MeshOptions options{config_.terms.van, address, config_.timeouts.peer, config_.devices};
      lanes_.push_back(std::make_unique<Lane>(static_cast<Lane::Owner&>(*this), ledger_, options));
      config_.self.lanes.push_back(lanes_.back()->address());
    }
  } catch (const VanError& error) {
    if (lanes_.empty()) {
      config_.problem = error.what();
      return;
    }
    // The device ran short of something, and the links will need some of it too.
    lanes_.resize((lanes_.size() + 1) / 2);
    config_.self.lanes.resize(lanes_.size());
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

void Node::check(const Request& request) const {
  const Signature& signature = request.signature;
  if (request.name.size() > kMaxNameBytes) {
    refuse(request, "starts a name of more than " + std::to_string(kMaxNameBytes) + " bytes.");
  }
  if (signature.kind <= Kind::kAverage && !signature.type.dtype()) {
    refuse(request, "has type " + signature.type.name() +
                        ". Sums take float16, bfloat16, float32, float64, int8, uint8, int32 and "
                        "int64.");
  }
  if (static_cast<uint32_t>(signature.root) >= topology_->ranks()) {
    refuse(request, "cannot come from root rank " + std::to_string(signature.root) +
                        ": the ranks are 0 to " + std::to_string(topology_->ranks() - 1) + ".");
  }
  if (!is_collective(signature.kind) &&
      request.server >= topology_->sites().size() - topology_->hosts()) {
    refuse(request, "is for server " + std::to_string(request.server) + ", which does not exist.");
  }
}

std::shared_ptr<Operation> Node::submit(Request request) {
  check(request);
  auto operation = ledger_.open(std::move(request));
  if (alone()) {
    if (operation->output != operation->input && operation->bytes != 0) {
      std::memcpy(operation->output, operation->input, operation->bytes);
    }
    ledger_.complete(*operation);
  } else if (is_collective(operation->signature.kind)) {
    lanes_[site_->lane(stripe_of(*topology_, operation->name))]->post(operation);
  } else {
    lanes_[operation->key % site_->lanes]->post(operation);
  }
  return operation;
}

void Node::on_planned(const std::shared_ptr<Operation>& operation, const Plan& plan) {
  operation->lanes_left = site_->lanes;
  for (uint32_t lane = 0; lane < site_->lanes; ++lane) lanes_[lane]->post(operation, plan);
}

bool Node::wait_done(Operation& operation, std::chrono::milliseconds timeout) {
  if (ledger_.wait_done(operation, timeout)) return true;
  if (!operation.matched && finished_peers_count_ != kNobodyFinished) ask_if_abandoned(operation);
  return false;
}

// The finished rank may have had its result while ours is on its way. So this asks only if that
// rank has made fewer calls, or once the result would have been lost anyway.
void Node::ask_if_abandoned(const Operation& operation) {
  const double waited = now() - operation.submitted_at;
  if (ledger_.collectives() <= finished_peers_count_ && waited < config_.timeouts.peer) return;
  if (now() < next_question_) return;
  next_question_ = now() + 1;
  on_control_thread([this, name = operation.name, waited] {
    client_->send(Control::kStalled, name, waited, Concern::kNone);
  });
}

void Node::finish() {
  if (finishing_.exchange(true)) return;
  const uint64_t count = ledger_.close();
  if (alone()) return outcome_.end(std::nullopt);
  on_control_thread([this, count] { client_->send(Control::kFinished, count); });
}

void Node::abandon(const std::string& what_happened) {
  if (alone()) return finish();
  on_control_thread([this, text = what_happened.substr(0, kMaxMessageBytes)] {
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

void Node::on_lane_connected() {
  if (--lanes_connecting_ == 0) on_control_thread([this] { client_->send(Control::kReady); });
}

void Node::on_control_thread(std::function<void()> errand) {
  const std::lock_guard lock(mutex_);
  errands_.push_back(std::move(errand));
  client_->wake();
}

void Node::run_errands() {
  std::unique_lock lock(mutex_);
  const auto errands = std::exchange(errands_, {});
  lock.unlock();
  for (const auto& errand : errands) errand();
}

void Node::run_control() {
  std::optional<Failure> failure;
  try {
    while (!released_) {
      run_errands();
      if (reported_ && (!client_->connected() || now() - reported_at_ > kVerdictSeconds)) {
        throw Failure(*reported_);
      }
      launcher_.die_if_orphaned();
      check_for_stall();
      client_->turn();
    }
  } catch (const Failure& thrown) {
    failure = thrown;
  } catch (const std::exception& error) {
    failure.emplace(Cause::kSystem, self().name() + " failed: " + error.what() + ".");
  }
  if (!config_.problem.empty()) failure.emplace(Cause::kConfig, config_.problem);
  end(released_ ? std::nullopt : failure);
}

void Node::on_control(Control type, Reader& reader) {
  switch (type) {
    case Control::kMembers:
      while (reader.left() != 0) roster_.members.push_back(reader.get<Member>());
      return;
    case Control::kRosterEnd:
      roster_.job = reader.get<uint64_t>();
      return start_lanes(reader.get<uint32_t>());
    case Control::kStart:
      if (topology_ == nullptr) throw Garbled();
      return outcome_.start();
    case Control::kQuery: {
      const auto operation = ledger_.in_flight(reader.get<std::string>());
      const bool submitted = operation != nullptr;
      return client_->send(Control::kReply, StallReply{submitted, submitted && operation->matched,
                                                       ledger_.last_submitted()});
    }
    case Control::kNotice:
      return log(Level::kWarning, reader.get<std::string>());
    case Control::kPeerFinished:
      finished_peers_count_ = reader.get<uint64_t>();
      return;
    case Control::kRelease:
      released_ = true;
      return;
    default:
      throw Garbled();
  }
}

void Node::start_lanes(uint32_t member) {
  if (topology_ != nullptr || member >= roster_.members.size()) throw Garbled();
  config_.self = roster_.members[member];
  topology_ = std::make_unique<Topology>(std::move(roster_), config_.terms.shared_memory);
  site_ = &topology_->sites()[topology_->site_of(member)];
  lanes_connecting_ = site_->lanes;
  for (uint32_t lane = 0; lane < site_->lanes; ++lane) {
    lanes_.at(lane)->start(*topology_, topology_->endpoint_of(member, lane));
  }
}

void Node::check_for_stall() {
  const auto oldest = finishing_ ? nullptr : ledger_.oldest_unmatched();
  if (oldest == nullptr) return;
  const Timeouts& limits = config_.timeouts;
  const double time = now();
  const double waited = time - oldest->submitted_at;
  const bool fatal = limits.stall > 0 && waited > limits.stall;
  const bool overdue = limits.stall_warning > 0 && waited > limits.stall_warning;
  if (std::exchange(stalled_sequence_, oldest->sequence) != oldest->sequence)
    next_stall_report_ = 0;
  if (!fatal && (!overdue || time < next_stall_report_)) return;
  next_stall_report_ = time + waited;
  client_->send(Control::kStalled, oldest->name, waited,
                fatal ? Concern::kFatal : Concern::kWarning);
}

// The lanes stop first, so that no caller gets a tensor back that is still being written.
void Node::end(const std::optional<Failure>& failure) {
  client_->close();
  for (const auto& lane : lanes_) lane->stop();
  if (failure) launcher_.tell_failure(failure->what());
  ledger_.close(failure.value_or(Failure(Cause::kUsage, "The job has shut down.")));
  outcome_.end(failure);
}

}  // namespace bps

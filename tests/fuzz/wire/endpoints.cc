// A whole job on one thread: two ranks on one host, one on another, and a spare server. They run
// real operations, and the input changes, forges and drops the messages between them.
#include "ps_core/data/dispatcher.h"
#include "tests/fuzz/heap.h"
#include "tests/fuzz/wire/clock.h"
#include "tests/fuzz/wire/network.h"
#include "tests/fuzz/wire/parts.h"
#include "tests/fuzz/wire/requests.h"

namespace bps::fuzz {
namespace {

constexpr uint32_t kRanks = 3;  // The server's seat and its endpoint have this number.
constexpr int kMostEndpointSteps = 24;
constexpr size_t kMostDeliveries = 400;
constexpr size_t kMostElements = 1 << 14;

// A lane, without its thread.
class Role final : Lane::Owner {
 public:
  explicit Role(Poller& poller) : mesh_(poller, pool_, {"tcp", "here", 60, {}, ""}) {}

  const LaneAddress& address() const { return mesh_.address(); }
  void start(const Roster& roster, uint32_t self) {
    topology_ = std::make_unique<Topology>(roster, true);
    post_.reset(new Post{*topology_, self, mesh_, pool_, ledger_});  // It must not be moved.
    dispatcher_ = std::make_unique<Dispatcher>(*post_, static_cast<Lane::Owner&>(*this));
    traffic_ = Traffic(topology_->sites().size());
    mesh_.connect(*topology_, self, *dispatcher_, traffic_);
  }
  const Topology& topology() const { return *topology_; }

  void submit(Request request) {
    try {
      latest_ = std::make_shared<Operation>(std::move(request), *topology_, post_->rank);
      ledger_.open({latest_});
    } catch (const Failure&) {
      return latest_.reset();
    }
    if (latest_->signature.kind == Kind::kAccess) {
      Plan plan;
      plan.id = mixed(post_->self, latest_->sequence);
      return on_planned(latest_, plan);
    }
    if (latest_->signature.kind == Kind::kJoin) tasks_.push_back({Lane::Task::kJoin});
    tasks_.push_back({Lane::Task::kSubmit, latest_});
  }
  void withdraw() {
    if (latest_ != nullptr) tasks_.push_back({Lane::Task::kWithdraw, latest_});
  }
  void hear_next(const std::vector<std::shared_ptr<ServerChange>>& changes) {
    if (changes_heard_ == changes.size()) return;
    tasks_.push_back({Lane::Task::kChangeServer, nullptr, nullptr, changes[changes_heard_++]});
  }

  void turn() {
    do {
      for (Lane::Task& task : std::exchange(tasks_, {})) dispatcher_->begin(std::move(task));
      dispatcher_->pump();
    } while (mesh_.progress());
    mesh_.watch_connecting();
  }

 private:
  void on_lane_connected() override {}
  void on_lane_failure(const Failure& /*failure*/) override {}
  void on_broken_link(const BrokenLink& /*link*/) override {}
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override {
    tasks_.push_back({Lane::Task::kTransfer, operation, std::make_shared<Plan>(std::move(plan))});
  }

  Pool pool_;
  Ledger ledger_;
  Traffic traffic_;
  Mesh mesh_;
  std::unique_ptr<Topology> topology_;
  std::unique_ptr<Post> post_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::vector<Lane::Task> tasks_;
  std::shared_ptr<Operation> latest_;
  size_t changes_heard_ = 0;
};

// A partition may be this large, but would take seconds.
bool is_slow_recipe(const Letter& letter) {
  if (Header::from(letter.label).message != Message::kRecipe) return false;
  if (letter.payload.size() < Writer(Recipe()).size()) return false;
  const uint64_t elements = Reader(buffer_of(letter.payload)).get<Recipe>().elements;
  return elements > kMostElements && elements <= kMaxPartitionBytes;
}

// In fragments if need be, as a mesh would send it.
void hand_over(const Letter& letter) {
  if (is_slow_recipe(letter)) return;
  const size_t size = letter.payload.size();
  if (size <= kMaxPayload) return letter.to->receive(letter.label, letter.payload);
  Header fragment{Message::kFragment};
  fragment.id = size;
  for (; fragment.extra < size; fragment.extra += kMaxPayload) {
    const std::byte* start = &letter.payload[fragment.extra];
    letter.to->receive(fragment.label(),
                       {start, start + std::min(kMaxPayload, size - fragment.extra)});
  }
  letter.to->receive(letter.label, {});
}

class Job {
 public:
  explicit Job(Script& script) : script_(script) {
    for (const char* machine : {"a", "a", "b", "c"}) {
      Member& member = roster_.members.emplace_back();
      member.is_server = roles_.size() == kRanks;
      member.rank = static_cast<int32_t>(roles_.size() % kRanks);
      member.machine = machine;
      member.lanes = {roles_.emplace_back(poller_).address()};
    }
    for (uint32_t seat = 0; seat <= kRanks; ++seat) roles_[seat].start(roster_, seat);
  }

  void play() {
    if (!script_.flag()) deliver(kMostDeliveries);
    for (int step = 0; step < kMostEndpointSteps && !script_.is_over(); ++step) {
      take_step();
      for (Role& role : roles_) role.turn();
    }
    deliver(kMostDeliveries);
  }

 private:
  void take_step() {
    switch (script_.below(9)) {
      case 0:
        return submit();
      case 1:
        return tamper();
      case 2:
        return forge();
      case 3:
        return deliver(script_.below(64));
      case 4:
        return change_server();
      case 5:
        return roles_[script_.below(kRanks)].hear_next(changes_);
      case 6:
        return roles_[script_.below(kRanks)].withdraw();
      case 7:
        return advance_clock(std::chrono::milliseconds(script_.get<uint16_t>()));
      default:
        return some_link().break_off();
    }
  }

  MockLink& some_link() { return *network_.links[script_.below(network_.links.size())]; }

  void submit() {
    const Request request = some_request(script_, roles_[0].topology());
    const uint32_t left_out = script_.below(1 << kRanks);
    for (const int32_t rank : request.group->ranks()) {
      if ((left_out >> rank & 1) != 0) continue;
      roles_[static_cast<size_t>(rank)].submit(with_tensors(request, rank, tensors_));
    }
  }

  void deliver(size_t count, std::optional<Message> until = std::nullopt) {
    for (; count != 0 && !network_.letters.empty() && deliveries_ < kMostDeliveries; --count) {
      if (Header::from(network_.letters.front().label).message == until) return;
      const Letter letter = std::move(network_.letters.front());
      network_.letters.pop_front();
      ++deliveries_;
      hand_over(letter);
      for (Role& role : roles_) role.turn();
    }
  }

  void garble(Letter& letter) {
    for (uint32_t changes = script_.below(4); changes != 0; --changes) {
      std::byte& changed = letter.label[script_.below(letter.label.size())];
      changed = script_.get<std::byte>();
    }
    script_.garble(letter.payload, 2 * kMaxPayload);
  }

  // With the next message of some kind.
  void tamper() {
    deliver(kMostDeliveries, static_cast<Message>(script_.below(32)));
    if (!network_.letters.empty()) garble(network_.letters.front());
  }

  // From the next message, if there is one.
  void forge() {
    Letter letter = network_.letters.empty() ? Letter{} : network_.letters.front();
    letter.to = &some_link();
    garble(letter);
    network_.letters.push_front(std::move(letter));
  }

  // In the order in which the scheduler would announce them.
  void change_server() {
    const auto kind = static_cast<ServerChange::Kind>(changes_.size() % 3);
    Member& server = roster_.members[kRanks];
    if (kind == ServerChange::kReplaced) {
      ++server.epoch;
      server.lanes = {roles_.emplace_back(poller_).address()};
      roles_.back().start(roster_, kRanks);
    }
    changes_.push_back(std::make_shared<ServerChange>(ServerChange{kind, kRanks, server}));
    const uint32_t late = script_.below(1 << kRanks);
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      if ((late >> rank & 1) == 0) roles_[rank].hear_next(changes_);
    }
  }

  Script& script_;
  Network network_;
  Poller poller_;
  Roster roster_;
  std::deque<Bytes> tensors_;
  std::deque<Role> roles_;
  std::vector<std::shared_ptr<ServerChange>> changes_;
  size_t deliveries_ = 0;
};

}  // namespace

void play_endpoints(Script& script) {
  reset_clock();
  Job(script).play();
}

}  // namespace bps::fuzz

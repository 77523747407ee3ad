// Fuzzes the data path with a whole job on one thread: two ranks on one host, one on another, and a
// spare server. They run real operations. The input changes, forges and drops their messages.
#include "tests/fuzz/wire/parts.h"
#include "tests/fuzz/wire/requests.h"
#include "tests/support/native/clock.h"
#include "tests/support/native/network.h"
#include "tests/support/native/process.h"

namespace bps::test {
namespace {

constexpr uint32_t kRanks = 3;  // This is also the server's roster index.
constexpr int kMaxEndpointSteps = 24;
constexpr size_t kMaxDeliveries = 400;
constexpr size_t kMaxFuzzedElements = 1 << 14;

// A process of the job, and what the fuzzer remembers about it.
class FuzzedProcess {
 public:
  explicit FuzzedProcess(Poller& poller) : process(poller) {}

  void try_submit(Request request) {
    try {
      latest_ = process.submit(std::move(request));
    } catch (const Failure&) {
      latest_.reset();
    }
  }
  void withdraw_latest() {
    if (latest_ != nullptr) process.post({IoTask::kWithdraw, latest_});
  }
  // Tells the process of the oldest change that it has not heard of.
  void hear_next(const std::vector<std::shared_ptr<ServerChange>>& changes) {
    if (changes_heard_ == changes.size()) return;
    process.post({IoTask::kChangeServer, nullptr, nullptr, changes[changes_heard_++]});
  }

  MockProcess process;

 private:
  std::shared_ptr<Operation> latest_;
  size_t changes_heard_ = 0;
};

// A spec may ask for a partition that is within its limit, but would take seconds to work on.
bool is_slow_spec(const Letter& letter) {
  if (Header::from(letter.label).message != Message::kChunkSpec) return false;
  if (letter.payload.size() < Writer(ChunkSpec()).size()) return false;
  const uint64_t elements = Reader(buffer_of(letter.payload)).get<ChunkSpec>().elements;
  return elements > kMaxFuzzedElements && elements <= kMaxPartitionBytes;
}

// Delivers a message. A large one comes in fragments, as a mesh would send it.
void hand_over(const Letter& letter) {
  if (is_slow_spec(letter)) return;
  const size_t size = letter.payload.size();
  if (size <= kMaxPayload) return letter.to->receive(letter.label, letter.payload);
  for (size_t offset = 0; offset < size; offset += kMaxPayload) {
    const std::byte* start = &letter.payload[offset];
    letter.to->receive(Fragment{size, offset}.header().label(),
                       {start, start + std::min(kMaxPayload, size - offset)});
  }
  letter.to->receive(letter.label, {});
}

class Job {
 public:
  explicit Job(Script& script) : script_(script) {
    for (const char* machine : {"a", "a", "b", "c"}) {
      Member& member = roster_.members.emplace_back();
      member.is_server = processes_.size() == kRanks;
      member.rank = static_cast<int32_t>(processes_.size() % kRanks);
      member.machine = machine;
      member.addresses = {processes_.emplace_back(poller_).process.address()};
    }
    for (uint32_t roster_index = 0; roster_index <= kRanks; ++roster_index)
      processes_[roster_index].process.start(roster_, roster_index);
  }

  void play() {
    if (!script_.flag()) deliver(kMaxDeliveries);
    for (int step = 0; step < kMaxEndpointSteps && !script_.is_over(); ++step) {
      take_step();
      run_all();
    }
    deliver(kMaxDeliveries);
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
        return processes_[script_.below(kRanks)].hear_next(changes_);
      case 6:
        return processes_[script_.below(kRanks)].withdraw_latest();
      case 7:
        return advance_clock(std::chrono::milliseconds(script_.get<uint16_t>()));
      default:
        return some_link().break_off();
    }
  }

  void run_all() {
    for (FuzzedProcess& fuzzed : processes_) fuzzed.process.run();
  }

  MockLink& some_link() { return *network_.links[script_.below(network_.links.size())]; }

  void submit() {
    const Request request = some_request(script_, processes_[0].process.topology());
    const uint32_t left_out = script_.below(1 << kRanks);
    for (const int32_t rank : request.group->ranks()) {
      if ((left_out >> rank & 1) != 0) continue;
      processes_[static_cast<size_t>(rank)].try_submit(with_tensors(request, rank, tensors_));
    }
  }

  void deliver(size_t count, std::optional<Message> until = std::nullopt) {
    for (; count != 0 && !network_.letters.empty() && deliveries_ < kMaxDeliveries; --count) {
      if (Header::from(network_.letters.front().label).message == until) return;
      const Letter letter = std::move(network_.letters.front());
      network_.letters.pop_front();
      ++deliveries_;
      hand_over(letter);
      run_all();
    }
  }

  void garble(Letter& letter) {
    for (uint32_t changes = script_.below(4); changes != 0; --changes) {
      std::byte& changed = letter.label[script_.below(letter.label.size())];
      changed = script_.get<std::byte>();
    }
    script_.garble(letter.payload, 2 * kMaxPayload);
  }

  // Runs the job up to the next message of some kind, and changes that message.
  void tamper() {
    deliver(kMaxDeliveries, static_cast<Message>(script_.below(32)));
    if (!network_.letters.empty()) garble(network_.letters.front());
  }

  // Puts a made-up message on some link. It starts as a copy of the next message, if there is one.
  void forge() {
    Letter letter = network_.letters.empty() ? Letter{} : network_.letters.front();
    letter.to = &some_link();
    garble(letter);
    network_.letters.push_front(std::move(letter));
  }

  // Loses, replaces and links the server, in the order in which the scheduler would announce that.
  void change_server() {
    const auto kind = static_cast<ServerChange::Kind>(changes_.size() % 3);
    Member& server = roster_.members[kRanks];
    if (kind == ServerChange::kReplaced) {
      ++server.server_version;
      server.addresses = {processes_.emplace_back(poller_).process.address()};
      processes_.back().process.start(roster_, kRanks);
    }
    changes_.push_back(std::make_shared<ServerChange>(ServerChange{kind, kRanks, server}));
    const uint32_t late = script_.below(1 << kRanks);
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      if ((late >> rank & 1) == 0) processes_[rank].hear_next(changes_);
    }
  }

  Script& script_;
  Network network_;
  Poller poller_;
  Roster roster_;
  std::deque<Bytes> tensors_;
  std::deque<FuzzedProcess> processes_;
  std::vector<std::shared_ptr<ServerChange>> changes_;
  size_t deliveries_ = 0;
};

}  // namespace

void play_endpoints(Script& script) {
  reset_clock();
  Job(script).play();
}

}  // namespace bps::test

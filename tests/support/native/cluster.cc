#include "tests/support/native/cluster.h"

#include <cmath>
#include <set>

#include "tests/support/native/clock.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

constexpr size_t kMaxMessagesInRun = 100'000;

}  // namespace

Floats Call::result() const {
  if (!is_done() || operation->failure) return {};
  const auto* first = reinterpret_cast<const float*>(operation->output);
  return {first, reinterpret_cast<const float*>(operation->output + operation->output_bytes)};
}

Cluster::Cluster(const std::string& ranks, const std::string& servers)
    : roster_(roster_of(ranks, servers)), processes_(roster_.members.size()) {
  reset_clock();
  for (uint32_t i = 0; i < processes_.size(); ++i) add_process(i);
  for (uint32_t i = 0; i < processes_.size(); ++i) processes_[i]->start(roster_, i);
  run();
  for (const MockProcess* started : processes_) {
    if (!started->is_connected()) throw std::logic_error("the cluster's links did not come up");
  }
  delivered_.clear();
}

void Cluster::add_process(uint32_t roster_index) {
  MockProcess& added = all_processes_.emplace_back(poller_);
  processes_[roster_index] = &added;
  roster_.members[roster_index].addresses = {added.address()};
  roster_indices_[network_.listeners.back()] = roster_index;
}

Request Cluster::request(Kind kind, const std::string& name) const {
  Request made;
  made.name = name;
  made.signature.kind = kind;
  made.signature.type = {ElementType::kFloat, 32};
  made.group = std::make_shared<Group>(topology());
  return made;
}

const Call& Cluster::submit(uint32_t rank, Request request, Floats tensor) {
  Call& call = calls_.emplace_back(Call{std::move(tensor), nullptr});
  request.signature.shape = {static_cast<int64_t>(call.tensor.size())};
  request.input = reinterpret_cast<std::byte*>(call.tensor.data());
  const Kind kind = request.signature.kind;
  if (!is_ragged(kind) && kind != Kind::kReduceScatter) {
    request.output = request.input;
    request.output_bytes = call.tensor.size() * sizeof(float);
  }
  call.operation = process(rank).submit(std::move(request));
  return call;
}

Calls Cluster::submit_all(const Request& request, const std::vector<Floats>& tensors) {
  Calls calls;
  for (uint32_t rank = 0; rank < tensors.size(); ++rank) {
    calls.push_back(&submit(rank, request, tensors[rank]));
  }
  return calls;
}

const Call& Cluster::allreduce(uint32_t rank, const std::string& name, Floats tensor) {
  return submit(rank, request(Kind::kAllReduce, name), std::move(tensor));
}

Calls Cluster::allreduce_all(const std::string& name, const std::vector<Floats>& tensors) {
  return submit_all(request(Kind::kAllReduce, name), tensors);
}

const Call& Cluster::join(uint32_t rank) {
  return submit(rank, request(Kind::kJoin, "join"), {static_cast<float>(rank)});
}

void Cluster::withdraw(const Call& call) {
  process(static_cast<uint32_t>(call.operation->rank)).post({IoTask::kWithdraw, call.operation});
}

SeenMessage Cluster::describe(const Letter& letter) const {
  return {roster_indices_.at(&letter.to->other->receiver), roster_indices_.at(&letter.to->receiver),
          Header::from(letter.label), letter.payload.size()};
}

std::deque<Letter>::iterator Cluster::next_letter(const MessageFilter& hold) {
  std::set<const MockLink*> links_seen;
  std::vector<std::deque<Letter>::iterator> ready;
  for (auto letter = network_.letters.begin(); letter != network_.letters.end(); ++letter) {
    const bool is_first_on_link = links_seen.insert(letter->to).second;
    if (!is_first_on_link || (hold && hold(describe(*letter)))) continue;
    if (!random_) return letter;
    ready.push_back(letter);
  }
  return ready.empty() ? network_.letters.end() : ready[(*random_)() % ready.size()];
}

void Cluster::run(const MessageFilter& hold) {
  for (MockProcess* living : processes_) {
    if (living != nullptr) living->run();
  }
  for (size_t messages = 0; messages < kMaxMessagesInRun; ++messages) {
    const auto next = next_letter(hold);
    if (next == network_.letters.end()) return;
    const Letter letter = std::move(*next);
    network_.letters.erase(next);
    if (letter.to->is_closed) continue;
    const SeenMessage& seen = delivered_.emplace_back(describe(letter));
    letter.to->receive(letter.label, letter.payload);
    process(seen.to).run();
  }
  throw std::logic_error("the cluster does not come to rest");
}

void Cluster::forge(uint32_t from, uint32_t to, const Header& header, const Bytes& payload) {
  for (const auto& link : network_.links) {
    const Letter letter{link.get(), header.label(), payload};
    const SeenMessage seen = describe(letter);
    if (seen.from == from && seen.to == to) return network_.letters.push_back(letter);
  }
  throw std::logic_error("these processes have no link");
}

void Cluster::kill_server(uint32_t roster_index) {
  processes_[roster_index] = nullptr;
  for (const auto& link : network_.links) {
    if (roster_indices_.at(&link->receiver) != roster_index) continue;
    link->close();
    link->other->close();
  }
}

void Cluster::announce(ServerChange::Kind kind, uint32_t roster_index, uint32_t rank) {
  const ServerChange change{kind, roster_index, roster_.members[roster_index]};
  process(rank).post(
      {IoTask::kChangeServer, nullptr, nullptr, std::make_shared<ServerChange>(change)});
}

void Cluster::announce_loss(uint32_t roster_index, uint32_t rank) {
  announce(ServerChange::kLost, roster_index, rank);
}

void Cluster::lose_server(uint32_t roster_index) {
  kill_server(roster_index);
  for (uint32_t rank = 0; rank < topology().ranks(); ++rank) announce_loss(roster_index, rank);
}

void Cluster::replace_server(uint32_t roster_index) {
  Member& server = roster_.members[roster_index];
  server.server_version = ++replacements_;
  add_process(roster_index);
  process(roster_index).start(roster_, roster_index);
  for (const auto kind : {ServerChange::kReplaced, ServerChange::kLinked}) {
    for (uint32_t rank = 0; rank < topology().ranks(); ++rank) announce(kind, roster_index, rank);
    run();
  }
}

size_t Cluster::count(const MessageFilter& filter) const {
  return static_cast<size_t>(std::count_if(delivered_.begin(), delivered_.end(), filter));
}

size_t Cluster::count(Message message) const {
  return count([message](const SeenMessage& seen) { return seen.is(message); });
}

size_t Cluster::bytes(const MessageFilter& filter) const {
  size_t total = 0;
  for (const SeenMessage& seen : delivered_) total += filter(seen) ? seen.bytes : 0;
  return total;
}

std::vector<Floats> random_tensors(size_t ranks, size_t size, uint32_t seed) {
  std::minstd_rand random(seed + 1);
  std::vector<Floats> tensors(ranks, Floats(size));
  for (Floats& tensor : tensors) {
    for (float& value : tensor) {
      const auto bits = random();
      value = std::ldexp(static_cast<float>(bits >> 4) - 0x1p26F, -static_cast<int>(bits % 16));
    }
  }
  return tensors;
}

Floats sum_in_order(const std::vector<Floats>& tensors) {
  Floats sum = tensors[0];
  for (size_t i = 1; i < tensors.size(); ++i) {
    std::transform(sum.begin(), sum.end(), tensors[i].begin(), sum.begin(), std::plus<>());
  }
  return sum;
}

bool all_have(const Calls& calls, const Floats& expected) {
  return std::all_of(calls.begin(), calls.end(), [&](const Call* call) {
    const Floats result = call->result();
    return !result.empty() && result.size() == expected.size() &&
           std::memcmp(result.data(), expected.data(), result.size() * sizeof(float)) == 0;
  });
}

}  // namespace bps::test

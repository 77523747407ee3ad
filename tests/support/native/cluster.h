// A whole job on one thread, for unit tests of the data path. It has no socket and no scheduler.
//
//   Cluster cluster("aab", "x");  // Two ranks on host a, one on b, and a spare server on x.
//   const Calls calls = cluster.allreduce_all("w", {{1}, {2}, {3}});
//   cluster.run();                // Now each call is done, and its result() is {6}.
//
// Messages move only inside run(), so a test can stop the job at any point and look at it.
#pragma once

#include <functional>
#include <random>

#include "tests/support/native/network.h"
#include "tests/support/native/process.h"

namespace bps::test {

using Floats = std::vector<float>;

// Sizes in elements. The first travels with its match request, and the second gets a plan.
constexpr size_t kEagerSize = 100;
constexpr size_t kPlannedSize = 8192;

// One rank's operation, with its tensor.
struct Call {
  Floats tensor;
  std::shared_ptr<Operation> operation;

  bool is_done() const { return operation->done; }
  std::string error() const { return operation->failure ? operation->failure->what() : ""; }
  // Empty unless the operation has succeeded.
  Floats result() const;
};
using Calls = std::vector<const Call*>;

// A message between two processes, which are given by their roster indices. An endpoint's messages
// to itself do not pass through the network, so they are never seen here.
struct SeenMessage {
  uint32_t from;
  uint32_t to;
  Header header;
  size_t bytes;  // Of the payload.

  bool is(Message message) const { return header.message == message; }
};
using MessageFilter = std::function<bool(const SeenMessage&)>;

class Cluster {
 public:
  // The arguments are as for roster_of(). All links are up when this returns.
  explicit Cluster(const std::string& ranks, const std::string& servers = "");

  const Topology& topology() const { return processes_[0]->topology(); }
  MockProcess& process(uint32_t roster_index) { return *processes_[roster_index]; }

  // A request of the whole job, on float32. Tests may change it before they submit it.
  Request request(Kind kind, const std::string& name) const;
  // Gives the request a tensor of one dimension. Results of the same size land in that tensor.
  const Call& submit(uint32_t rank, Request request, Floats tensor);
  // Rank r submits tensors[r].
  Calls submit_all(const Request& request, const std::vector<Floats>& tensors);
  const Call& allreduce(uint32_t rank, const std::string& name, Floats tensor);
  Calls allreduce_all(const std::string& name, const std::vector<Floats>& tensors);
  const Call& join(uint32_t rank);
  void withdraw(const Call& call);

  // Delivers messages until none is left. Those for which `hold` is true stay in the network, and
  // so do all behind them on the same link. Throws if the job never comes to rest.
  void run(const MessageFilter& hold = nullptr);
  // From now on run() picks the next link at random. Each link still keeps its own order.
  void shuffle(uint32_t seed) { random_ = std::make_unique<std::mt19937>(seed); }
  // Hands `to` a message that `from` never sent.
  void forge(uint32_t from, uint32_t to, const Header& header, const Bytes& payload = {});

  // Ends a server. What it has sent and what is on the way to it is lost. The ranks do not know
  // yet.
  void kill_server(uint32_t roster_index);
  // Tells a rank of that, as the scheduler would.
  void announce_loss(uint32_t roster_index, uint32_t rank);
  // Kills a server, and tells all ranks.
  void lose_server(uint32_t roster_index);
  // Starts a replacement for a lost server, and runs until all ranks are linked to it.
  void replace_server(uint32_t roster_index);

  // The messages that have been delivered since the links came up.
  size_t count(const MessageFilter& filter) const;
  size_t count(Message message) const;
  size_t bytes(const MessageFilter& filter) const;

 private:
  void add_process(uint32_t roster_index);
  void announce(ServerChange::Kind kind, uint32_t roster_index, uint32_t rank);
  SeenMessage describe(const Letter& letter) const;
  std::deque<Letter>::iterator next_letter(const MessageFilter& hold);

  Network network_;
  Poller poller_;
  Roster roster_;
  std::deque<Call> calls_;
  std::deque<MockProcess> all_processes_;  // With the killed ones.
  std::vector<MockProcess*> processes_;    // By roster index. Null for a killed server.
  std::unordered_map<const Receiver*, uint32_t> roster_indices_;
  std::unique_ptr<std::mt19937> random_;
  uint16_t replacements_ = 0;
  std::vector<SeenMessage> delivered_;
};

// One tensor for each rank. The magnitudes differ so much that the order of a sum shows in its
// bits.
std::vector<Floats> random_tensors(size_t ranks, size_t size, uint32_t seed = 0);
// Adds tensors from left to right, in float32.
Floats sum_in_order(const std::vector<Floats>& tensors);
// Whether every call has succeeded with exactly these bits.
bool all_have(const Calls& calls, const Floats& expected);

}  // namespace bps::test

// A spare's tallies and its hosts' custody together, over links that deliver at random moments.
#include "ps_core/data/custody.h"

#include <gtest/gtest.h>

#include <random>

#include "ps_core/data/tallies.h"

namespace bps {
namespace {

constexpr uint32_t kHosts = 3;
constexpr uint32_t kServer = 7;

struct Host {
  Custody custody;
  std::deque<Header> arriving;
  std::set<uint32_t> received;

  std::set<uint32_t> kept() const {
    std::set<uint32_t> chunks;
    for (const auto& result : Custody(custody).release(kServer)) chunks.insert(result.header.chunk);
    return chunks;
  }
};

class Model {
 public:
  void serve(uint32_t chunk, const std::vector<uint32_t>& senders) {
    Pieces pushes;
    for (const uint32_t host : senders) {
      tallies_.note(host, hosts[host].custody.tally(kServer));
      pushes.push_back({host, {}});
    }
    for (const uint32_t asked : tallies_.add(pushes))
      hosts[asked].arriving.push_back({Message::kAskTally});
    for (const uint32_t host : senders) {
      Header result{Message::kResult};
      result.chunk = chunk;
      result.tally = tallies_.settled(host);
      hosts[host].arriving.push_back(result);
    }
  }

  void deliver(uint32_t index) {
    Host& host = hosts[index];
    const Header header = host.arriving.front();
    host.arriving.pop_front();
    if (header.message == Message::kAskTally)
      return tallies_.note(index, host.custody.tally(kServer));
    host.received.insert(header.chunk);
    host.custody.keep(kServer, {header, {}, 0});
  }

  std::array<Host, kHosts> hosts;

 private:
  Tallies tallies_;
};

TEST(Custody, KeepsEachResultThatAnotherHostLacksAndLittleElse) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  Model model;
  for (uint32_t chunk = 0; chunk < 3000; ++chunk) {
    model.serve(
        chunk, chunk / 500 % 2 == 0 ? std::vector<uint32_t>{0, 1, 2} : std::vector<uint32_t>{0, 2});
    for (uint32_t index = 0; index < kHosts; ++index) {
      for (const size_t lag = random() % 6; model.hosts[index].arriving.size() > lag;)
        model.deliver(index);
    }
    for (const Host& host : model.hosts) {
      const std::set<uint32_t> kept = host.kept();
      ASSERT_LT(kept.size(), 30U) << chunk;
      for (const Host& other : model.hosts) {
        for (const Header& owed : other.arriving) {
          if (owed.message != Message::kResult) continue;
          ASSERT_EQ(kept.count(owed.chunk), host.received.count(owed.chunk)) << owed.chunk;
        }
      }
    }
  }
}

TEST(Custody, RefusesCountsThatCannotBe) {
  Header result;
  result.tally = 2;
  EXPECT_THROW(Custody().keep(kServer, {result, {}, 0}), Garbled);
  EXPECT_THROW(Tallies().note(0, 1), Garbled);
}

}  // namespace
}  // namespace bps

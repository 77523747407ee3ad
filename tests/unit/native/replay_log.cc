// A spare's ack tracker and its hosts' replay logs together, over links with random delays.
#include "ps_core/recovery/replay_log.h"

#include <gtest/gtest.h>

#include <random>

#include "ps_core/recovery/ack_tracker.h"

namespace bps {
namespace {

constexpr uint32_t kHosts = 3;
constexpr uint32_t kServer = 7;

struct Host {
  ReplayLog replay_log;
  std::deque<Header> arriving;
  std::set<uint32_t> received;

  std::set<uint32_t> kept() const {
    std::set<uint32_t> chunks;
    for (const auto& result : ReplayLog(replay_log).release(kServer)) {
      chunks.insert(ChunkKey::of(result.header).index);
    }
    return chunks;
  }
};

class AckModel {
 public:
  void serve(uint32_t chunk, const std::vector<uint32_t>& senders) {
    Pieces pushes;
    for (const uint32_t host : senders) {
      ack_tracker_.note_ack_count(host, hosts[host].replay_log.ack_count(kServer));
      pushes.push_back({host, {}});
    }
    for (const uint32_t asked : ack_tracker_.add_result(pushes)) {
      hosts[asked].arriving.push_back({Message::kAckRequest});
    }
    for (const uint32_t host : senders) {
      Header result{Message::kResult};
      ChunkKey{0, chunk}.write(result);
      result.ack_count = ack_tracker_.settled(host);
      hosts[host].arriving.push_back(result);
    }
  }

  void deliver(uint32_t index) {
    Host& host = hosts[index];
    const Header header = host.arriving.front();
    host.arriving.pop_front();
    if (header.message == Message::kAckRequest) {
      return ack_tracker_.note_ack_count(index, host.replay_log.ack_count(kServer));
    }
    host.received.insert(ChunkKey::of(header).index);
    host.replay_log.keep(kServer, {header, {}, 0});
  }

  std::array<Host, kHosts> hosts;

 private:
  AckTracker ack_tracker_;
};

TEST(ReplayLog, KeepsEachResultThatAnotherHostLacksAndLittleElse) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  AckModel model;
  for (uint32_t chunk = 0; chunk < 3000; ++chunk) {
    model.serve(
        chunk, chunk / 500 % 2 == 0 ? std::vector<uint32_t>{0, 1, 2} : std::vector<uint32_t>{0, 2});
    for (uint32_t index = 0; index < kHosts; ++index) {
      for (const size_t lag = random() % 6; model.hosts[index].arriving.size() > lag;) {
        model.deliver(index);
      }
    }
    for (const Host& host : model.hosts) {
      const std::set<uint32_t> kept = host.kept();
      ASSERT_LT(kept.size(), 30U) << chunk;
      for (const Host& other : model.hosts) {
        for (const Header& owed : other.arriving) {
          if (owed.message != Message::kResult) continue;
          const uint32_t index = ChunkKey::of(owed).index;
          ASSERT_EQ(kept.count(index), host.received.count(index)) << index;
        }
      }
    }
  }
}

TEST(ReplayLog, RefusesCountsThatCannotBe) {
  Header result;
  result.ack_count = 2;
  EXPECT_THROW(ReplayLog().keep(kServer, {result, {}, 0}), Garbled);
  EXPECT_THROW(AckTracker().note_ack_count(0, 1), Garbled);
}

}  // namespace
}  // namespace bps

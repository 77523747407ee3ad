// Which RDMA port carries each chunk. The ports are mocks, so the test decides when writes land.
#include <gtest/gtest.h>

#include <cstring>

#include "tests/support/native/network.h"
#include "transports/poller.h"
#include "transports/pool.h"
#include "transports/rdma/stream.h"

namespace bps::rdma {
namespace {

constexpr size_t kChunk = size_t{64} << 10;

struct HeldRail final : Rail {
  struct HeldPath final : Path {
    explicit HeldPath(HeldRail& on) : rail(on) {}
    std::string address() const override { return {}; }
    void connect(const std::string& /*peer*/) override {}
    void post(Post post) override {
      (post.target ? rail.writes : rail.packets).push_back(std::move(post));
    }
    bool idle() const override { return rail.writes.empty() && rail.packets.empty(); }
    HeldRail& rail;
  };

  std::unique_ptr<Region> register_memory(const Slab& /*slab*/, bool /*peers_write*/) override {
    return std::make_unique<Region>();
  }
  std::unique_ptr<Path> make_path(uint64_t /*owner*/, bool /*for_packets*/) override {
    return std::make_unique<HeldPath>(*this);
  }
  void add_receive(Buffer /*buffer*/, const Region& /*region*/) override {}
  void flush() override {}
  bool poll(Events& /*events*/) override { return false; }

  std::vector<Post> packets, writes;
};

struct End final : Receiver {
  End(size_t ports, bool probes) : hub(rails(ports), pool, size_t{256} << 20) {
    stream.add_path(0);
    for (size_t port = 0; port < ports; ++port) stream.add_path(port);
    stream.start({}, probes);
  }
  static Rails rails(size_t ports) {
    Rails rails(ports);
    for (auto& each : rails) each = std::make_unique<HeldRail>();
    return rails;
  }
  HeldRail& rail(size_t port) const { return dynamic_cast<HeldRail&>(*hub.rails()[port]); }

  void send_packets_to(End& peer) {
    stream.transmit();
    for (size_t port = 0; port < hub.rails().size(); ++port) {
      for (const Post& post : std::exchange(rail(port).packets, {})) {
        PacketHeader header{};
        std::memcpy(&header, post.data.data(), sizeof header);
        peer.stream.on_packet(header,
                              post.data.slice(sizeof header, post.data.size() - sizeof header));
      }
    }
  }

  void on_message(Link& /*link*/, const Label& /*label*/, Buffer /*payload*/) override {}
  void on_closed(Link& /*link*/, const std::string& /*reason*/) override {}

  Poller poller;
  Pool pool;
  Hub hub;
  test::MockLink link{*this};
  Stream stream{hub, {poller, pool, *this, 60}, link, 0};
};

class Striping : public testing::TestWithParam<size_t> {
 protected:
  // The chunk is announced, granted and posted. Then writes land on all ports from `first_live`.
  void send(size_t size, size_t first_live = 0) {
    sender.stream.queue({}, sender.pool.take(size));
    sender.send_packets_to(receiver);
    receiver.send_packets_to(sender);
    sender.send_packets_to(receiver);
    for (size_t port = first_live; port < ports; ++port) {
      for (const Post& write : std::exchange(sender.rail(port).writes, {})) {
        const uint32_t write_id = write.target.value_or(Target{}).write_id;
        const Landing* landing = receiver.hub.landings().on_landed(write_id);
        if (landing == nullptr) FAIL() << "No room was granted for this write.";
        receiver.stream.on_landed(*landing);
        carried[port] += write.data.size();
      }
    }
  }

  const size_t ports = GetParam();
  End sender{ports, true}, receiver{ports, false};
  std::vector<size_t> carried = std::vector<size_t>(ports);
};

TEST_P(Striping, ChunksThatComeOneAtATimeUseAllPortsAlike) {
  size_t total = 0;
  for (size_t i = 0; i < 20 * ports; ++i) {
    const size_t size = i % 2 == 0 ? kChunk : kChunk / 4;
    send(size);
    total += size;
  }
  for (const size_t bytes : carried) {
    EXPECT_GE(bytes + 2 * kChunk, total / ports);
    EXPECT_LE(bytes, total / ports + 2 * kChunk);
  }
}

TEST_P(Striping, APortThatFallsBehindIsPassedOverAndThenMakesUpForIt) {
  for (size_t i = 0; i < 40 * ports; ++i) send(kChunk, 1);
  EXPECT_LE(sender.rail(0).writes.size(), 2 + kMaxPayload / kChunk);
  for (size_t i = 0; i < 60 * ports; ++i) send(kChunk);
  for (const size_t bytes : carried) EXPECT_NEAR(static_cast<double>(bytes) / kChunk, 100, 2);
}

INSTANTIATE_TEST_SUITE_P(Ports, Striping, testing::Values(2, 3, kMaxPairs));

}  // namespace
}  // namespace bps::rdma

// What every van must do. To test a new van, add it to the list at the end.
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <functional>
#include <system_error>
#include <thread>

#include "tests/integration/transports/side.h"
#include "transports/reasons.h"

namespace bps {
namespace {

struct Choice {
  const char* van;
  const char* listen_on;
  bool encrypts = true;

  Security security(const char* key = kKey) const { return {key, encrypts}; }
  std::string name() const { return std::string(van) + (encrypts ? "" : "_unencrypted"); }
};

class Conformance : public testing::TestWithParam<Choice> {
 protected:
  Conformance() { std::signal(SIGPIPE, SIG_IGN); }

  bool run_until(const std::function<bool()>& done, std::chrono::milliseconds limit = 30s) {
    for (const auto deadline = Clock::now() + limit; !done();) {
      if (Clock::now() > deadline) return false;
      client.turn();
      server.turn();
    }
    return true;
  }
  bool deliver(size_t count) {
    return run_until([&] { return server.received.size() >= count; });
  }
  void settle() {
    run_until([] { return false; }, 100ms);
  }

  std::deque<Borrowed> borrowed;
  Side server{GetParam().van, GetParam().security()};
  Side client{GetParam().van, GetParam().security()};
  std::string address = server.van->listen(GetParam().listen_on);
  std::shared_ptr<Link> link = client.van->connect(address);
};

TEST_P(Conformance, CarriesEverySizeInOrderBothWays) {
  std::vector<size_t> sizes{0, 215, 216, 217, kMaxPayload - 1, kMaxPayload, 0};
  for (size_t size = 1; size < kMaxPayload; size *= 2) sizes.insert(sizes.end(), {size, size + 1});
  server.react = [&](Link& from) {
    from.send(server.received.back().label, server.received.back().payload);
  };
  for (uint32_t i = 0; i < sizes.size(); ++i) client.send(*link, i, sizes[i]);
  ASSERT_TRUE(run_until([&] { return client.received.size() == sizes.size(); }));
  for (uint32_t i = 0; i < sizes.size(); ++i) EXPECT_TRUE(client.has(i, i, sizes[i])) << sizes[i];
}

TEST_P(Conformance, CarriesAFloodOfSmallMessages) {
  for (uint32_t i = 0; i < 20000; ++i) client.send(*link, i, i % 300);
  ASSERT_TRUE(deliver(20000));
  for (uint32_t i = 0; i < 20000; ++i) ASSERT_TRUE(server.has(i, i, i % 300)) << i;
}

TEST_P(Conformance, NeitherASlowReaderNorHeldPayloadsLoseOrStopAnything) {
  for (uint32_t i = 0; i < 100; ++i) client.send(*link, i, kMaxPayload - i);
  for (int i = 0; i < 100; ++i) client.turn();
  ASSERT_TRUE(deliver(100));
  for (uint32_t i = 0; i < 100; ++i) ASSERT_TRUE(server.has(i, i, kMaxPayload - i)) << i;
}

TEST_P(Conformance, ReturnsEachBufferOnceAndOnlyWhenItMayBeReused) {
  const auto size_of = [](uint32_t i) { return 1 + (i * size_t{40507}) % kMaxPayload; };
  for (uint32_t i = 0; i < 60; ++i) {
    link->send(label_of(i), borrowed.emplace_back(bytes_of(i, size_of(i))).lend());
  }
  for (int i = 0; i < 100; ++i) client.turn();
  ASSERT_TRUE(deliver(60));
  for (uint32_t i = 0; i < 60; ++i) EXPECT_TRUE(server.has(i, i, size_of(i))) << i;
  EXPECT_TRUE(run_until([&] {
    return std::all_of(borrowed.begin(), borrowed.end(),
                       [](const Borrowed& memory) { return memory.returns == 1; });
  }));
}

TEST_P(Conformance, DeliversWholeWhetherOrNotItUsesTheDestination) {
  Borrowed& target = borrowed.emplace_back(std::vector<std::byte>(100000));
  server.wanted = target.lend();
  client.send(*link, 5, 100000);
  client.send(*link, 6, 100000);
  ASSERT_TRUE(deliver(2));
  EXPECT_TRUE(server.has(0, 5, 100000));
  EXPECT_TRUE(server.has(1, 6, 100000));
  server.wanted = {};
  server.received.clear();
  EXPECT_EQ(target.returns, 1);
}

TEST_P(Conformance, ReturnsADestinationThatItGotInAdvanceWhenTheLinkIsClosed) {
  client.send(*link, 0, 1);
  ASSERT_TRUE(deliver(1));
  Borrowed& target = borrowed.emplace_back(std::vector<std::byte>(100000));
  server.wanted_in_advance = target.lend();
  client.send(*link, 1, 100000);
  for (int i = 0; i < 100; ++i) client.turn();
  for (int i = 0; i < 100; ++i) server.turn();
  server.wanted_in_advance = {};
  server.received[0].link->close();
  EXPECT_EQ(target.returns, 1);
  settle();
  EXPECT_EQ(target.bytes, std::vector<std::byte>(100000, std::byte{0xee}));
}

TEST_P(Conformance, ReturnsWhatItWasLentForAFrozenPeerWhenTheLinkIsClosed) {
  for (uint32_t i = 0; i < 40; ++i) client.send(*link, i, kMaxPayload);
  ASSERT_TRUE(deliver(40));
  settle();
  for (uint32_t i = 0; i < 40; ++i) {
    link->send(label_of(i), borrowed.emplace_back(bytes_of(i, kMaxPayload)).lend());
  }
  for (int i = 0; i < 100; ++i) client.turn();
  link->close();
  for (const Borrowed& memory : borrowed) EXPECT_EQ(memory.returns, 1);
}

TEST_P(Conformance, CarriesSizesThatKeepChanging) {
  const auto size_of = [](uint32_t i) { return i % 90 == 89 ? kMaxPayload : 9000 + i % 7 * 9000; };
  for (uint32_t sent = 0; sent < 300;) {
    for (const uint32_t end = sent + 10; sent < end; ++sent)
      client.send(*link, sent, size_of(sent));
    ASSERT_TRUE(deliver(sent));
  }
  for (uint32_t i = 0; i < 300; ++i) ASSERT_TRUE(server.has(i, i, size_of(i))) << i;
}

// The receiver keeps them all, so the shared-memory van runs out of room on its board.
TEST_P(Conformance, CarriesASharedPayloadOverSeveralLinks) {
  const std::array links{link, client.van->connect(address), link};
  for (uint32_t i = 0; i < 80; ++i) {
    const Buffer shared = client.van->share(borrowed.emplace_back(bytes_of(i, 20000 + i)).lend());
    for (const auto& each : links) each->send(label_of(i), shared);
    ASSERT_TRUE(deliver((i + 1) * links.size()));
  }
  for (uint32_t i = 0; i < 80 * links.size(); ++i)
    ASSERT_TRUE(server.has(i, i / 3, 20000 + i / 3)) << i;
}

TEST_P(Conformance, KeepsManyLinksApart) {
  std::vector<std::shared_ptr<Link>> links;
  for (uint32_t i = 0; i < 30; ++i) {
    links.push_back(client.van->connect(address));
    client.send(*links.back(), i, 1000);
  }
  server.react = [&](Link& from) { from.send(server.received.back().label, {}); };
  ASSERT_TRUE(run_until([&] { return client.received.size() == 30; }));
  for (const Side::Message& message : client.received) {
    EXPECT_EQ(message.link, links.at(static_cast<size_t>(message.label[0])));
  }
}

TEST_P(Conformance, ReportsACloseOnceAfterWhatHadLeft) {
  client.send(*link, 1, 5000);
  ASSERT_TRUE(deliver(1));
  client.send(*link, 2, 5000);
  client.turn();
  link->close();
  client.send(*link, 3, 10);
  ASSERT_TRUE(run_until([&] { return !server.closed.empty(); }));
  settle();
  ASSERT_EQ(server.received.size(), 2U);
  EXPECT_TRUE(server.has(1, 2, 5000));
  EXPECT_EQ(server.closed.size(), 1U);
  EXPECT_TRUE(client.closed.empty());
}

TEST_P(Conformance, ReportsAPeersEndAndReturnsWhatWasQueued) {
  client.send(*link, 0, 1);
  ASSERT_TRUE(deliver(1));
  for (uint32_t i = 0; i < 80; ++i) {
    link->send(label_of(i), borrowed.emplace_back(bytes_of(i, kMaxPayload)).lend());
  }
  client.turn();
  server.van.reset();
  ASSERT_TRUE(run_until([&] { return !client.closed.empty(); }));
  EXPECT_FALSE(client.closed[0].empty());
  for (const Borrowed& memory : borrowed) EXPECT_EQ(memory.returns, 1);
}

TEST_P(Conformance, OutlivesLinksThatEndInTheMiddleOfAMessage) {
  // Such an end looks like a break, so the server needs an address at which to ask.
  link->close();
  client.van->listen(GetParam().listen_on);
  link = client.van->connect(address);
  for (size_t round = 1; round <= 20; ++round) {
    server.received.clear();
    client.send(*link, 0, 1);
    ASSERT_TRUE(deliver(1));
    for (uint32_t i = 0; i < 2; ++i) client.send(*link, i, kMaxPayload);
    client.turn();
    for (int i = 0; i < 100; ++i) server.turn();
    link->close();
    ASSERT_TRUE(run_until([&] { return server.closed.size() == round; }));
    link = client.van->connect(address);
  }
  server.received.clear();
  client.send(*link, 7, 100000);
  ASSERT_TRUE(deliver(1));
  EXPECT_TRUE(server.has(0, 7, 100000));
}

TEST_P(Conformance, MayBeClosedFromItsOwnCallback) {
  server.react = [](Link& from) { from.close(); };
  for (uint32_t i = 0; i < 10; ++i) client.send(*link, i, 100);
  ASSERT_TRUE(run_until([&] { return !client.closed.empty(); }));
  EXPECT_EQ(server.received.size(), 1U);
  EXPECT_TRUE(server.closed.empty());
}

TEST_P(Conformance, ReportsAnEndThatShowsDuringAnotherLinksCallback) {
  Side dying(GetParam().van, GetParam().security());
  dying.van->listen(GetParam().listen_on);  // A refusal there shows its death.
  dying.send(*dying.van->connect(address), 0, 1);
  ASSERT_TRUE(run_until([&] {
    dying.turn();
    return server.received.size() == 1;
  }));
  client.send(*link, 1, 1);
  ASSERT_TRUE(deliver(2));
  settle();
  client.send(*link, 2, 1);
  client.turn();
  dying.van.reset();
  std::this_thread::sleep_for(50ms);
  server.react = [](Link& from) { from.close(); };
  server.send(*server.received[0].link, 3, 1);
  server.poller.wait(0ms);
  EXPECT_TRUE(run_until([&] { return !server.closed.empty(); }, 5s));
}

TEST_P(Conformance, ReportsAnAddressWhereNobodyListens) {
  link->close();
  server.van.reset();
  link = client.van->connect(address);
  client.send(*link, 0, 100);
  EXPECT_TRUE(client.closed.empty()) << "no callback may run inside a call";
  EXPECT_TRUE(run_until([&] { return client.closed.size() == 1; }));
}

TEST_P(Conformance, CarriesNothingForAnEndWithAnotherKey) {
  for (const char* key : {"another key", ""}) {
    Side stranger(GetParam().van, GetParam().security(key));
    const auto attempt = stranger.van->connect(address);
    stranger.send(*attempt, 0, 100);
    ASSERT_TRUE(run_until([&] {
      stranger.turn();
      return !stranger.closed.empty();
    }));
    EXPECT_EQ(stranger.closed[0], kOtherKey);
  }
  client.send(*link, 1, 100);
  ASSERT_TRUE(deliver(1));
  EXPECT_TRUE(server.has(0, 1, 100));
  EXPECT_TRUE(server.closed.empty());
}

TEST_P(Conformance, RefusesAnAddressThatIsTaken) {
  EXPECT_THROW(client.van->listen(address), std::system_error);
}

TEST_P(Conformance, LetsAnIdleThreadSleep) {
  client.send(*link, 0, kMaxPayload);
  ASSERT_TRUE(deliver(1));
  settle();
  for (Side* side : {&client, &server}) {
    // After its last write, a van may wake once or twice to see that the bytes have arrived.
    Clock::duration longest{};
    for (int turn = 0; turn < 3 && longest < 95ms; ++turn) {
      const auto began = Clock::now();
      side->turn(100ms);
      longest = std::max(longest, Clock::now() - began);
    }
    EXPECT_GE(longest, 95ms);
  }
}

// A lost wake-up would leave one of the threads asleep for a minute.
TEST_P(Conformance, WakesASleeperForEveryMessageAndForRoom) {
  constexpr uint32_t kRounds = 2000;
  const auto burst_of = [](uint32_t round) { return round % 500 == 0 ? 70U : 1U; };
  Clock::duration longest{};
  auto end_lap = [&, last = Clock::now()]() mutable {
    const auto time = Clock::now();
    longest = std::max(longest, time - std::exchange(last, time));
  };
  std::thread echo([&] {
    server.react = [&](Link& from) {
      from.send(label_of(0), {});
      server.received.clear();
    };
    for (server.turn(); server.closed.empty(); server.van->progress()) server.turn(60s);
  });
  for (uint32_t round = 0; round < kRounds && client.closed.empty(); ++round) {
    const uint32_t burst = burst_of(round);
    for (uint32_t i = 0; i < burst; ++i) client.send(*link, 0, burst > 1 ? kMaxPayload : 8);
    while (client.received.size() < burst && client.closed.empty()) client.turn(60s);
    client.received.clear();
    end_lap();
  }
  link->close();
  echo.join();
  end_lap();
  EXPECT_EQ(client.closed, std::vector<std::string>());
  EXPECT_LT(longest, 59s);
}

// An RDMA port's address, where there is one.
const char* rdma_address() {
  const char* given = std::getenv("LISTEN_ON");  // NOLINT(concurrency-mt-unsafe)
  return given != nullptr ? given : "127.0.0.1:0";
}

INSTANTIATE_TEST_SUITE_P(Vans, Conformance,
                         testing::Values(Choice{"tcp", "127.0.0.1:0"},
                                         Choice{"tcp", "127.0.0.1:0", false}, Choice{"shm", ""},
                                         Choice{"verbs", rdma_address()},
                                         Choice{"fabric", rdma_address()}),
                         [](const auto& choice) { return choice.param.name(); });

}  // namespace
}  // namespace bps

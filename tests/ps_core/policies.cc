// The core's decisions that need no network: sites, shares, offers, the window and slow spares.
// The last two run against a model of the links, since real time has no place in a test.
#include <gtest/gtest.h>

#include <algorithm>

#include "ps_core/data/balancer.h"
#include "ps_core/data/group.h"
#include "ps_core/data/layout.h"
#include "ps_core/data/offer.h"
#include "transports/van.h"
#include "transports/wire.h"

namespace bps {
namespace {

// Each entry is a machine's name. Equal names among the ranks make one host.
Topology make_topology(const std::string& ranks, const std::string& servers, size_t lanes = 1) {
  Roster roster;
  for (const bool is_server : {false, true}) {
    int32_t rank = 0;
    for (const char machine : is_server ? servers : ranks) {
      Member& member = roster.members.emplace_back();
      member.is_server = is_server;
      member.rank = rank++;
      member.machine = machine;
      member.lanes.resize(is_server ? lanes + 1 : lanes);
    }
  }
  return {roster, true};
}

void expect_shares(const Topology& topology, const std::vector<double>& wanted) {
  const std::vector<double> shares = shares_of_sum(topology, Group(topology).hosts(), {});
  ASSERT_EQ(shares.size(), wanted.size());
  for (size_t i = 0; i < shares.size(); ++i) EXPECT_NEAR(shares[i], wanted[i], 1e-12) << i;
}

TEST(Shares, FollowTheFormulaFromWhereServersRun) {
  expect_shares(make_topology("aabb", ""), {0.5, 0.5});
  expect_shares(make_topology("abcd", "xy"), {0.1, 0.1, 0.1, 0.1, 0.3, 0.3});
  expect_shares(make_topology("abcd", "xxy"), {0.1, 0.1, 0.1, 0.1, 0.15, 0.15, 0.3});
  expect_shares(make_topology("ab", "ab"), {0.5, 0.5, 0, 0});
  expect_shares(make_topology("ab", "wxyz"), {0, 0, 0.25, 0.25, 0.25, 0.25});
  expect_shares(make_topology("aa", "x"), {1, 0});
}

TEST(Shares, AGroupOnHalfOfTheHostsCountsOnHalfOfTheSpares) {
  const std::vector<double> shares =
      shares_of_sum(make_topology("abcdefgh", "wxyz"), {1, 3, 5, 7}, {});
  const std::vector<double> wanted{0, 0.1, 0, 0.1, 0, 0.1, 0, 0.1, 0.15, 0.15, 0.15, 0.15};
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(shares.at(i), wanted[i], 1e-12) << i;
}

TEST(Topology, LinksAreMutualAndReachEveryCounterpart) {
  for (const char* ranks : {"a", "aaa", "abab", "aaabbc", "aaaaabbbbbbbccc"}) {
    const Topology topology = make_topology(ranks, "xy", 2);
    const auto linked = [&](uint32_t a, uint32_t b) {
      const auto peers = topology.peers_of(a);
      return a == b || std::count(peers.begin(), peers.end(), b) == 1;
    };
    for (uint32_t a = 0; a < topology.endpoints().size(); ++a) {
      for (const uint32_t b : topology.peers_of(a)) EXPECT_TRUE(linked(b, a));
    }
    for (uint32_t stripe = 0; stripe < topology.stripes(); ++stripe) {
      for (const Site& site : topology.sites()) {
        EXPECT_TRUE(linked(topology.sites()[0].owner(stripe), site.owner(stripe)));
      }
    }
  }
}

TEST(Layout, CoversTheTensorWithinTheChunkSizeAndByShare) {
  const Topology topology = make_topology("aabcd", "xy");
  const std::vector<double> shares = shares_of_sum(topology, Group(topology).hosts(), {});
  for (const size_t bytes : {1UL, 65UL, 9000UL, 24577UL, 1000003UL, (5UL << 30) + 1}) {
    for (const uint32_t chunk_bytes : {8192U, 524288U}) {
      std::vector<double> served(shares.size());
      const uint64_t operations = bytes < 1000000 ? 500 : 1;
      for (uint64_t id = 0; id < operations; ++id) {
        const Layout layout(bytes, shares, id, chunk_bytes);
        size_t covered = 0;
        for (size_t i = 0; i < layout.chunks(); ++i) {
          const Chunk chunk = layout.chunk(i);
          ASSERT_TRUE(chunk.offset == covered && covered % 8 == 0 && chunk.size <= chunk_bytes);
          covered += chunk.size;
          served[chunk.site] += static_cast<double>(chunk.size);
        }
        ASSERT_EQ(covered, bytes);
      }
      for (size_t site = 0; site < shares.size(); ++site) {
        EXPECT_NEAR(served[site] / static_cast<double>(bytes * operations), shares[site], 0.02);
      }
    }
  }
}

TEST(Pacer, WindowFollowsTheLinkUpAndDown) {
  const Topology topology = make_topology("ab", "");
  for (const double round_trip : {0.0001, 0.01}) {
    Pacer pacer(topology, 1);
    for (const double link : {12.5e6, 400e6, 30e6}) {
      for (int i = 0; i < 3000; ++i) {
        const auto window = static_cast<double>(pacer.window(round_trip));
        const double rate = std::min(link, window / round_trip);
        const uint32_t bytes = pacer.chunk_bytes(0.5);
        pacer.record({bytes, 0, window / rate, bytes / rate, true}, round_trip);
      }
      EXPECT_NEAR(static_cast<double>(pacer.window(round_trip)) / link, 0.008 + 2 * round_trip,
                  1e-3);
    }
  }
}

TEST(Pacer, AnIdleCallerIsNotASlowLink) {
  const Topology topology = make_topology("ab", "");
  Pacer pacer(topology, 1);
  const size_t before = pacer.window(0);
  for (int i = 0; i < 1000; ++i) pacer.record({1000, 0, 0.001, 0.001, false}, 0);
  EXPECT_EQ(pacer.window(0), before);
}

// Hosts with links of 100 MB/s, and spares with the given fractions of that.
class Links {
 public:
  Links(size_t hosts, std::vector<double> speeds)
      : spares(std::move(speeds)),
        topology_(
            make_topology(std::string("abcdefgh", hosts), std::string("stuvwxyz", spares.size()))),
        balancer_(topology_, false) {}

  // Runs operations of 100 MB, and returns the last one's time against the hosts' time alone.
  double run(int operations, bool planned_earlier = false) {
    const double n = topology_.hosts();
    double seconds = 0;
    for (int i = 0; i < operations; ++i) {
      if (!planned_earlier) planned_ = speeds();
      const auto shares = shares_of_sum(topology_, Group(topology_).hosts(), planned_);
      std::vector<double> busy(shares.size(), (1 + (n - 2) * shares[0]) / host_speed);
      for (size_t spare = 0; spare < spares.size(); ++spare) {
        busy[topology_.hosts() + spare] = n * shares[topology_.hosts() + spare] / spares[spare];
      }
      seconds = *std::max_element(busy.begin(), busy.end());
      const bool without_spares = std::all_of(shares.begin() + topology_.hosts(), shares.end(),
                                              [](double share) { return share == 0; });
      for (uint32_t step = 0; step < 500 * shares.size(); ++step) {
        const auto site = static_cast<uint32_t>(step % shares.size());
        if (shares[site] == 0) continue;
        const double elapsed = seconds / 500 * shares[site];
        const double latency = std::max(busy[site], busy[0]) > 0.999 * seconds ? 0.008 : 0.001;
        time_ += elapsed;
        balancer_.record({static_cast<size_t>(2e5 * shares[site]), site, latency, elapsed, true, 0,
                          without_spares},
                         time_);
      }
    }
    return seconds * host_speed / (2 * (n - 1) / n);
  }

  std::vector<uint8_t> speeds() const { return balancer_.speeds(time_); }

  std::vector<double> spares;
  double host_speed = 1;

 private:
  Topology topology_;
  Balancer balancer_;
  std::vector<uint8_t> planned_;
  double time_ = 1;
};

TEST(Balancer, KeepsEqualSparesAtTheirFullShare) {
  EXPECT_NEAR(Links(4, {1, 1}).run(3), 0.8, 1e-6);
  EXPECT_NEAR(Links(4, {1, 1, 1, 1}).run(3), 2.0 / 3, 1e-6);
}

TEST(Balancer, EndsItsMeasuringWhereverTheBreakFallsInItsEpochs) {
  const Topology topology = make_topology("abcd", "st");
  for (int before = 120; before < 220; before += 10) {
    Balancer balancer(topology, false);
    double time = 1;
    const auto deliver = [&](int milliseconds, uint32_t sites) {
      for (int i = 0; i < milliseconds; ++i) {
        time += 0.001;
        balancer.record(
            {100'000, static_cast<uint32_t>(i) % sites, 0.008, 0.001, true, 0, sites == 4}, time);
      }
    };
    deliver(before, 6);
    ASSERT_EQ(balancer.speeds(time), (std::vector<uint8_t>{0, 0}));
    deliver(110, 4);  // It is enough for some other lane.
    deliver(20, 6);
    EXPECT_TRUE(balancer.speeds(time).empty()) << before;
  }
}

TEST(Balancer, TakesNoRunOfTheHostsChunksForTheirCapacity) {
  const Topology topology = make_topology("abc", "s");
  Balancer balancer(topology, false);
  double time = 1;
  const auto deliver = [&](uint32_t site, double elapsed, bool without_spares) {
    const double latency = site == 3 ? 0.2 : 0.001;
    balancer.record({100'000, site, latency, elapsed, true, 0, without_spares}, time += elapsed);
  };
  for (uint32_t i = 0; i < 200; ++i) deliver(i % 20 < 12 ? i % 3 : 3, 0.1, false);
  ASSERT_EQ(balancer.speeds(time), std::vector<uint8_t>{0});
  for (uint32_t i = 0; i < 200; ++i) deliver(i % 3, 0.005, true);
  EXPECT_EQ(balancer.speeds(time), std::vector<uint8_t>{0});
}

TEST(Balancer, ASlowSpareNeverCostsFivePercent) {
  for (const size_t hosts : {2U, 4U, 8U}) {
    for (const double speed : {0.01, 0.1, 0.3, 0.6, 0.85, 0.93}) {
      EXPECT_LT(Links(hosts, {speed}).run(25), 1.05) << hosts << " " << speed;
      EXPECT_LT(Links(hosts, {1, speed}).run(25), 1.05) << hosts << " " << speed;
      EXPECT_LT(Links(hosts, std::vector(hosts, speed)).run(25), 1.05) << hosts << " " << speed;
    }
  }
}

TEST(Balancer, UsesWhatASlowSpareHas) { EXPECT_LT(Links(4, {1, 1, 0.5}).run(25), 0.78); }

TEST(Balancer, TakesBackASpareThatRecovers) {
  Links links(4, {1, 0.2});
  links.run(25);
  links.spares[1] = 1;
  EXPECT_NEAR(links.run(1000), 0.8, 1e-6);
}

TEST(Balancer, SoonRecoversFromAHiccup) {
  Links links(4, {1, 1, 1, 1});
  links.run(3);
  links.host_speed = 0.5;
  links.run(1);
  links.host_speed = 1;
  EXPECT_NEAR(links.run(8), 2.0 / 3, 1e-6);
}

TEST(Balancer, BackwardPassesThatTakeTheCoresCostTheSparesNothing) {
  Links links(4, {1, 1, 1, 1});
  links.run(3);
  for (int step = 0; step < 40; ++step) {
    ASSERT_TRUE(links.speeds().empty()) << step;
    links.host_speed = 0.7;
    links.run(1);
    for (const uint8_t speed : links.speeds()) ASSERT_GT(speed, 0) << step;
    links.host_speed = 1;
    links.run(1, true);
  }
}

TEST(Offer, FitsInAMessageWhenEveryRankDisagrees) {
  for (const auto& [ranks, splits] : {std::pair(100'000, 0U), std::pair(1024, 1024U)}) {
    Offer merged;
    for (int32_t rank = 0; rank < ranks; ++rank) {
      Offer own;
      own.opinions.push_back({{}, rank});
      own.opinions[0].signature.shape = {rank};
      own.opinions[0].signature.splits.resize(splits);
      merged.merge(own);
    }
    EXPECT_LT(Writer(merged).size(), kMaxPayload);
    EXPECT_NE(merged.objection().find("rank 0 has (0,), rank 1 has (1,)"), std::string::npos);
  }
}

TEST(Balancer, DoesNotBlameSparesForSlowerHosts) {
  Links links(4, {1, 1, 1, 1});
  links.run(100);
  links.host_speed = 0.5;
  EXPECT_NEAR(links.run(4), 2.0 / 3, 1e-6);
}

}  // namespace
}  // namespace bps

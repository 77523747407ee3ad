// Sites, endpoints and their links, groups, and the table of spare servers.
#include "ps_core/topology/topology.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "ps_core/failure.h"
#include "ps_core/topology/group.h"
#include "ps_core/topology/server_table.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

TEST(Topology, LinksAreMutualAndReachEveryCounterpart) {
  for (const char* ranks : {"a", "aaa", "abab", "aaabbc", "aaaaabbbbbbbccc"}) {
    const Topology topology = topology_of(ranks, "xy", 2);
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

TEST(Group, ItsKeyDependsOnTheRanksAndTheirOrder) {
  const Topology topology = topology_of("aab", "");
  EXPECT_EQ(Group(topology, {0, 1, 2}).key(), Group::kWholeJob);
  EXPECT_NE(Group(topology, {2, 1, 0}).key(), Group::kWholeJob);
  EXPECT_NE(Group(topology, {0, 2}).key(), Group(topology, {2, 0}).key());
}

TEST(Group, RefusesRanksThatRepeatOrDoNotExist) {
  const Topology topology = topology_of("aab", "");
  for (const std::vector<int32_t>& ranks : {std::vector<int32_t>{}, {1, 1}, {0, 3}, {-1}}) {
    EXPECT_THROW(Group(topology, ranks), Failure) << testing::PrintToString(ranks);
  }
}

TEST(ServerTable, AReplacementServesNoPlanFromBeforeIt) {
  const Topology topology = topology_of("ab", "x");
  const uint32_t spare = topology.endpoint_of(2, 0);
  ServerTable table(topology);
  EXPECT_TRUE(table.serves(spare, 0));

  Member server = topology.member_at(spare);
  table.apply({ServerChange::kLost, 2, server});
  EXPECT_FALSE(table.serves(spare, 0));

  server.server_version = 1;
  table.apply({ServerChange::kReplaced, 2, server});
  EXPECT_FALSE(table.serves(spare, 0));
  EXPECT_TRUE(table.serves(spare, table.server_version()));
}

TEST(Members, EachHasACpuOnlyIfThoseThatShareTheirCpusHaveEnough) {
  const auto have_cpus = [](const std::vector<std::pair<uint32_t, uint32_t>>& firsts_and_counts) {
    std::vector<Member> members;
    for (const auto& [first, count] : firsts_and_counts) {
      members.emplace_back().first_cpu = first;
      members.back().cpus = count;
    }
    return each_has_a_cpu(members);
  };
  EXPECT_TRUE(have_cpus({{0, 2}, {0, 2}}));
  EXPECT_TRUE(have_cpus({{0, 1}, {1, 1}}));
  EXPECT_FALSE(have_cpus({{0, 2}, {0, 2}, {0, 2}}));
  EXPECT_FALSE(have_cpus({{0, 4}, {4, 1}, {4, 1}}));
  EXPECT_FALSE(have_cpus({{0, 0}, {1, 0}}));  // A quota grants too little.
}

}  // namespace
}  // namespace bps::test

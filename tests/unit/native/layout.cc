// Each site's share of a sum, and the cut of a tensor into chunks.
#include "ps_core/schedule/layout.h"

#include <gtest/gtest.h>

#include "ps_core/topology/group.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

void expect_shares(const Topology& topology, const std::vector<double>& wanted) {
  const std::vector<double> shares = shares_of_sum(topology, Group(topology).hosts(), {});
  ASSERT_EQ(shares.size(), wanted.size());
  for (size_t i = 0; i < shares.size(); ++i) EXPECT_NEAR(shares[i], wanted[i], 1e-12) << i;
}

TEST(Shares, FollowTheFormulaFromWhereServersRun) {
  expect_shares(topology_of("aabb", ""), {0.5, 0.5});
  expect_shares(topology_of("abcd", "xy"), {0.1, 0.1, 0.1, 0.1, 0.3, 0.3});
  expect_shares(topology_of("abcd", "xxy"), {0.1, 0.1, 0.1, 0.1, 0.15, 0.15, 0.3});
  expect_shares(topology_of("ab", "ab"), {0.5, 0.5, 0, 0});
  expect_shares(topology_of("ab", "wxyz"), {0, 0, 0.25, 0.25, 0.25, 0.25});
  expect_shares(topology_of("aa", "x"), {1, 0});
}

TEST(Shares, AGroupOnHalfOfTheHostsCountsOnHalfOfTheSpares) {
  const std::vector<double> shares =
      shares_of_sum(topology_of("abcdefgh", "wxyz"), {1, 3, 5, 7}, {});
  const std::vector<double> wanted{0, 0.1, 0, 0.1, 0, 0.1, 0, 0.1, 0.15, 0.15, 0.15, 0.15};
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(shares.at(i), wanted[i], 1e-12) << i;
}

TEST(Layout, CoversTheTensorWithinTheChunkSizeAndByShare) {
  const Topology topology = topology_of("aabcd", "xy");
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

}  // namespace
}  // namespace bps::test

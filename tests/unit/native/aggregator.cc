// Summing across hosts, and the loss of a spare server, in a job on the in-process network.
#include <gtest/gtest.h>

#include "tests/support/native/cluster.h"

namespace bps::test {
namespace {

TEST(Aggregator, SumsInHostOrderWhateverTheOrderOfArrival) {
  const std::vector<Floats> tensors = random_tensors(3, kPlannedSize);
  const Floats expected = sum_in_order(tensors);
  ASSERT_NE(expected, sum_in_order({tensors[2], tensors[1], tensors[0]}));
  std::array<uint32_t, 3> arrival{0, 1, 2};
  do {
    Cluster cluster("abc", "xyz");  // The spares sum everything, so every push can be held up.
    const Calls calls = cluster.allreduce_all("w", tensors);
    for (const uint32_t host : arrival) {
      cluster.run(
          [&](const SeenMessage& seen) { return seen.is(Message::kPush) && seen.from != host; });
    }
    EXPECT_TRUE(all_have(calls, expected)) << testing::PrintToString(arrival);
  } while (std::next_permutation(arrival.begin(), arrival.end()));
}

TEST(Aggregator, TheBitsDependNeitherOnTheSparesNorOnTheTensorsSize) {
  for (const size_t size : {kEagerSize, kPlannedSize}) {
    const std::vector<Floats> tensors = random_tensors(4, size);
    for (const std::string spares : {"", "x", "xy", "xxyz"}) {
      Cluster cluster("aabc", spares);
      cluster.shuffle(static_cast<uint32_t>(spares.size()));
      const Calls calls = cluster.allreduce_all("w", tensors);
      cluster.run();
      EXPECT_TRUE(all_have(calls, sum_in_order(tensors))) << size << " " << spares;
    }
  }
}

// Host h keeps 64 values in every 1,024, at an offset that overlaps with its neighbours'.
std::vector<Floats> mostly_zeros(size_t hosts) {
  std::vector<Floats> tensors = random_tensors(hosts, kPlannedSize);
  for (size_t host = 0; host < hosts; ++host) {
    for (size_t i = 0; i < kPlannedSize; ++i) {
      if (i % 1024 < 32 * host || i % 1024 >= 32 * host + 64) tensors[host][i] = 0;
    }
  }
  return tensors;
}

size_t bytes_of(const Cluster& cluster, Message message) {
  return cluster.bytes([message](const SeenMessage& seen) { return seen.is(message); });
}

TEST(Aggregator, RunsOfZerosStayOffTheLinksAndChangeNoBit) {
  Cluster cluster("abc", "xyz");
  const std::vector<Floats> tensors = mostly_zeros(3);
  const Calls calls = cluster.allreduce_all("w", tensors);
  cluster.run();
  EXPECT_TRUE(all_have(calls, sum_in_order(tensors)));
  const size_t dense_bytes = 3 * kPlannedSize * sizeof(float);
  EXPECT_LT(bytes_of(cluster, Message::kPush), dense_bytes / 10);
  EXPECT_LT(bytes_of(cluster, Message::kResult), dense_bytes / 5);
}

TEST(Aggregator, OneDensePieceMakesTheResultDense) {
  Cluster cluster("abc", "xyz");
  std::vector<Floats> tensors = mostly_zeros(3);
  tensors[1] = random_tensors(1, kPlannedSize, 1)[0];
  const Calls calls = cluster.allreduce_all("w", tensors);
  cluster.run();
  EXPECT_TRUE(all_have(calls, sum_in_order(tensors)));
  const size_t dense_bytes = 3 * kPlannedSize * sizeof(float);
  EXPECT_LT(bytes_of(cluster, Message::kPush), dense_bytes / 2);
  EXPECT_GT(bytes_of(cluster, Message::kResult), dense_bytes * 3 / 4);
}

TEST(Aggregator, APushForMoreHostsThanTheJobHasClosesTheLink) {
  Cluster cluster("ab", "x");
  Header push{Message::kPush};
  Route route;
  route.hosts = 3;
  route.write(push);
  cluster.forge(1, 2, push);
  cluster.run();
  ASSERT_EQ(cluster.process(2).broken_links().size(), 1U);
  EXPECT_EQ(cluster.process(2).broken_links()[0].roster_index, 1U);
}

TEST(Aggregator, ASparesResultThatDoesNotDecodeEndsTheJob) {
  Cluster cluster("ab", "xy");
  cluster.allreduce_all("w", random_tensors(2, kPlannedSize));
  SeenMessage push{};
  const auto hold_pushes = [&](const SeenMessage& seen) {
    if (seen.is(Message::kPush)) push = seen;
    return seen.is(Message::kPush);
  };
  cluster.run(hold_pushes);
  Header result = push.header.as(Message::kResult);
  Packing{true, true}.write(result);
  cluster.forge(push.to, push.from, result, Bytes(100));
  EXPECT_THROW(cluster.run(hold_pushes), Failure);
}

// Each test starts with a sum submitted on three hosts, which have one spare server.
class LostServer : public testing::Test {
 protected:
  static constexpr uint32_t kSpare = 4;

  // Runs the job, but lets the spare's results reach only the ranks below `served_ranks`.
  void run_with_results_for(uint32_t served_ranks) {
    cluster.run(
        [=](const SeenMessage& seen) { return seen.from == kSpare && seen.to >= served_ranks; });
  }
  size_t pushes_to_spare() const {
    return cluster.count(
        [](const SeenMessage& seen) { return seen.is(Message::kPush) && seen.to == kSpare; });
  }

  Cluster cluster{"aabc", "x"};
  const std::vector<Floats> tensors = random_tensors(4, kPlannedSize);
  const Floats expected = sum_in_order(tensors);
  const Calls calls = cluster.allreduce_all("w", tensors);
};

TEST_F(LostServer, PiecesAreSummedAgainIfNoHostHasTheResult) {
  run_with_results_for(0);
  ASSERT_FALSE(calls[0]->is_done());
  cluster.lose_server(kSpare);
  cluster.run();
  EXPECT_TRUE(all_have(calls, expected));
  EXPECT_EQ(cluster.count(Message::kReplayResult), 0U);
}

TEST_F(LostServer, TheResultIsReplayedIfAHostHasOverwrittenItsInput) {
  run_with_results_for(2);
  ASSERT_TRUE(all_have({calls[0], calls[1]}, expected));
  ASSERT_FALSE(calls[2]->is_done());
  cluster.lose_server(kSpare);
  cluster.run();
  EXPECT_TRUE(all_have(calls, expected));
}

TEST(Aggregator, AReplayedAverageIsDividedOnce) {
  Cluster cluster("abc", "x");
  Request average = cluster.request(Kind::kAllReduce, "w");
  average.signature.op = Op::kAverage;
  const Floats ones(kPlannedSize, 1);
  const Calls calls = cluster.submit_all(average, {ones, ones, Floats(kPlannedSize, 2)});
  cluster.run([](const SeenMessage& seen) { return seen.from == 3 && seen.to != 0; });
  ASSERT_TRUE(calls[0]->is_done());
  cluster.lose_server(3);
  cluster.run();
  EXPECT_TRUE(all_have(calls, Floats(kPlannedSize, 4.0F / 3)));
  EXPECT_LT(bytes_of(cluster, Message::kResult), kPlannedSize * sizeof(float) / 10);
}

// The substitute then gets the replayed result before the other hosts' pieces, or after them.
class LostServerHeardInTurn : public LostServer,
                              public testing::WithParamInterface<std::array<uint32_t, 4>> {};

INSTANTIATE_TEST_SUITE_P(Orders, LostServerHeardInTurn,
                         testing::Values(std::array{0U, 1U, 2U, 3U}, std::array{3U, 2U, 1U, 0U},
                                         std::array{2U, 0U, 1U, 3U}));

TEST_P(LostServerHeardInTurn, AllRanksGetTheResult) {
  run_with_results_for(2);
  cluster.kill_server(kSpare);
  for (const uint32_t rank : GetParam()) {
    cluster.announce_loss(kSpare, rank);
    cluster.run();
  }
  EXPECT_TRUE(all_have(calls, expected));
}

TEST_F(LostServer, AReplacementGetsOnlyTheChunksOfLaterPlans) {
  // The sum has its plan, but host a's pieces have not yet passed its relays.
  const auto is_rank_piece = [](const SeenMessage& seen) { return seen.is(Message::kRankPiece); };
  cluster.run(is_rank_piece);
  cluster.lose_server(kSpare);
  cluster.run(is_rank_piece);
  const size_t before = pushes_to_spare();
  cluster.replace_server(kSpare);
  EXPECT_TRUE(all_have(calls, expected));
  EXPECT_EQ(pushes_to_spare(), before);

  const Calls later = cluster.allreduce_all("w", tensors);
  cluster.run();
  EXPECT_TRUE(all_have(later, expected));
  EXPECT_GT(pushes_to_spare(), before);
}

}  // namespace
}  // namespace bps::test

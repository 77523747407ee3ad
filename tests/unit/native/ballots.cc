// The offers and votes of a table's steps, for a table whose rows have one float.
#include "ps_core/tables/ballots.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "tests/support/native/bytes.h"

namespace bps {
namespace {

constexpr int64_t kId = 7;
constexpr uint32_t kShard = shard_of(kId);

class Voting : public testing::Test {
 protected:
  void offer(uint32_t rank, uint32_t number, float gradient) {
    const Buffer payload = test::exact_buffer(sizeof kId + sizeof gradient);
    store(payload.data(), kId);
    store(payload.data() + sizeof kId, gradient);
    ballots_.offer(rank, number, 1, payload);
  }

  void vote(uint32_t rank, uint32_t number, uint32_t step, uint32_t voters, size_t rows = 1,
            float scale = 1) {
    const IdBatch batch(&kId, rows);
    ShardSet shards;
    shards.add(kShard);
    ballots_.vote(rank, number, step, shards,
                  {voters, scale, {}, {batch.starts.begin(), batch.starts.end()}});
  }

  // The row's gradient, if the shard can take the step.
  std::optional<float> take(uint32_t step) {
    if (!ballots_.take(kShard, step, merged_)) return std::nullopt;
    EXPECT_EQ(merged_.numbering.ids(), std::vector<int64_t>{kId});
    return merged_.rows.at(0);
  }

  ShardNorm measure(const Measure& what) { return ballots_.measure(kShard, what, merged_); }

 private:
  Ballots ballots_{1};
  MergedGradient merged_;
};

TEST_F(Voting, AStepWaitsForEveryVoteAndRowAndAddsInRankOrderWhateverArrivesFirst) {
  const std::array gradients{1e8F, -1e8F, 1.0F};  // Their sum is 1 only if the last comes last.
  std::array<uint32_t, 6> events{0, 1, 2, 3, 4, 5};
  uint32_t step = 0;
  do {
    ++step;
    for (const uint32_t event : events) {
      ASSERT_EQ(take(step), std::nullopt);
      const uint32_t rank = event / 2;
      if (event % 2 == 0) offer(rank, step, gradients[rank]);
      if (event % 2 == 1) vote(rank, step, step, 3);
    }
    ASSERT_EQ(take(step), 1);
    ASSERT_EQ(take(step), std::nullopt);
  } while (std::next_permutation(events.begin(), events.end()));
}

TEST_F(Voting, AnOfferReplacesTheLastOneUnlessThatHasAVote) {
  offer(0, 1, NAN);
  offer(0, 2, 2);
  EXPECT_EQ(measure({2, {1}, {1}}).offered, 0U);
  vote(0, 2, 1, 1);
  offer(0, 3, 3);
  vote(0, 3, 2, 1);
  EXPECT_EQ(take(1), 2);
  EXPECT_EQ(take(2), 3);
}

TEST_F(Voting, ARankWithoutRowsCountsAndItsSkippedOfferDoesNot) {
  offer(1, 1, NAN);
  offer(0, 2, 6);
  vote(0, 2, 1, 2, 1, 0.5);
  EXPECT_EQ(take(1), std::nullopt);
  vote(1, 2, 1, 2, /*rows=*/0);
  EXPECT_EQ(take(1), 3);
}

TEST_F(Voting, AnOfferCannotBeVotedForTwice) {
  vote(0, 1, 1, 2);
  EXPECT_THROW(vote(0, 1, 2, 2), Garbled);
}

TEST_F(Voting, TheNormIsThatOfTheScaledSum) {
  offer(0, 1, 2);
  offer(1, 5, -10);
  EXPECT_EQ(measure({2, {1, 5}, {1, 0.5}}).offered, 2U);
  EXPECT_EQ(measure({2, {1, 5}, {1, 0.5}}).power, 9);
  EXPECT_EQ(measure({3, {1, 5}, {1, 0.5}}).power, 27);
  EXPECT_EQ(measure({INFINITY, {1, 5}, {1, 0.5}}).power, 3);
  offer(0, 2, NAN);
  EXPECT_TRUE(std::isnan(measure({INFINITY, {2, 5}, {1, 1}}).power));
}

}  // namespace
}  // namespace bps

// Matching: MatchClient and Matcher, in a job on the in-process network.
#include <gtest/gtest.h>

#include "tests/support/native/cluster.h"

namespace bps::test {
namespace {

// Each of these tests runs with a tensor that is eager, and with one that gets a plan.
class Matching : public testing::TestWithParam<size_t> {
 protected:
  static Floats filled(float value) {
    Floats tensor(GetParam(), value);
    return tensor;
  }

  Cluster cluster{"aab"};
};

INSTANTIATE_TEST_SUITE_P(EagerAndPlanned, Matching, testing::Values(kEagerSize, kPlannedSize));

TEST_P(Matching, NothingMovesUntilTheLastRankSubmits) {
  Calls calls{&cluster.allreduce(2, "w", filled(4)), &cluster.allreduce(0, "w", filled(1))};
  cluster.run();
  for (const Call* call : calls) EXPECT_FALSE(call->operation->matched);
  EXPECT_EQ(cluster.count(Message::kRankPiece) + cluster.count(Message::kPush), 0U);

  calls.push_back(&cluster.allreduce(1, "w", filled(2)));
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(7)));
}

TEST_P(Matching, OnlyALargeTensorTravelsInChunks) {
  const Calls calls = cluster.allreduce_all("w", {filled(1), filled(2), filled(4)});
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(7)));
  EXPECT_EQ(cluster.count(Message::kPush) != 0, GetParam() == kPlannedSize);
}

TEST_P(Matching, RanksMaySubmitNamesInDifferentOrders) {
  cluster.shuffle(1);
  std::array<Calls, 6> calls;
  const std::array<std::array<size_t, 6>, 3> orders{
      {{0, 1, 2, 3, 4, 5}, {5, 4, 3, 2, 1, 0}, {3, 0, 5, 1, 4, 2}}};
  for (size_t step = 0; step < calls.size(); ++step) {
    for (uint32_t rank = 0; rank < orders.size(); ++rank) {
      const size_t name = orders[rank][step];
      const auto value = static_cast<float>(10 * name + rank);
      calls[name].push_back(&cluster.allreduce(rank, std::to_string(name), filled(value)));
    }
    cluster.run();
  }
  for (size_t name = 0; name < calls.size(); ++name) {
    EXPECT_TRUE(all_have(calls[name], filled(static_cast<float>(30 * name + 3)))) << name;
  }
}

TEST_P(Matching, AMismatchIsRefusedByNameAndTouchesNoTensor) {
  const Calls good = cluster.allreduce_all("bias", {filled(1), filled(2), filled(4)});
  const Calls bad = cluster.allreduce_all("weight", {filled(1), Floats(3, 1), filled(1)});
  cluster.run();
  EXPECT_TRUE(all_have(good, filled(7)));
  for (const Call* call : bad) {
    EXPECT_EQ(call->error(), "Ranks disagree on the shape of \"weight\": rank 0 and 1 more have (" +
                                 std::to_string(GetParam()) + ",), rank 1 has (3,).");
    EXPECT_EQ(call->tensor, Floats(call->tensor.size(), 1));
  }

  const Calls again = cluster.allreduce_all("weight", {filled(1), filled(1), filled(1)});
  cluster.run();
  EXPECT_TRUE(all_have(again, filled(3)));
}

TEST_P(Matching, AMismatchBetweenHostsIsRefused) {
  Request maximum = cluster.request(Kind::kAllReduce, "w");
  maximum.signature.op = Op::kMax;
  Calls calls = cluster.allreduce_all("w", {filled(1), filled(2)});
  calls.push_back(&cluster.submit(2, maximum, filled(4)));
  cluster.run();
  for (const Call* call : calls) {
    EXPECT_EQ(call->error(),
              "Ranks disagree on the operation of \"w\": rank 0 and 1 more have a sum, rank 2 "
              "has a maximum.");
  }
}

TEST_P(Matching, OneNameInTwoGroupsIsTwoOperations) {
  Request pair = cluster.request(Kind::kAllReduce, "w");
  pair.group = std::make_shared<Group>(cluster.topology(), std::vector<int32_t>{2, 0});
  const Calls everybody = cluster.allreduce_all("w", {filled(1), filled(2), filled(4)});
  const Calls two{&cluster.submit(0, pair, filled(10)), &cluster.submit(2, pair, filled(20))};
  cluster.run();
  EXPECT_TRUE(all_have(everybody, filled(7)));
  EXPECT_TRUE(all_have(two, filled(30)));
}

TEST_P(Matching, AnAllgatherIsInRankOrderWhateverTheOrderOfSubmission) {
  const std::vector<Floats> tensors{filled(1), Floats(3, 2), Floats(5, 3)};
  Calls calls;
  for (const uint32_t rank : {2U, 1U, 0U}) {
    calls.push_back(&cluster.submit(rank, cluster.request(Kind::kAllGather, "g"), tensors[rank]));
    cluster.run();
  }
  Floats expected;
  for (const Floats& tensor : tensors)
    expected.insert(expected.end(), tensor.begin(), tensor.end());
  EXPECT_TRUE(all_have(calls, expected));
}

TEST_P(Matching, ARequestCanBeWithdrawnOnItsHost) {
  const Call& first = cluster.allreduce(0, "w", filled(100));
  cluster.run();
  cluster.withdraw(first);
  cluster.run();
  EXPECT_EQ(first.error(), "\"w\" was withdrawn.");

  const Calls calls = cluster.allreduce_all("w", {filled(1), filled(2), filled(4)});
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(7)));
}

TEST_P(Matching, AWithdrawalFromTheHomeHostLeavesTheHostsOtherRankWaiting) {
  const Call& staying = cluster.allreduce(0, "w", filled(1));
  const Call& leaving = cluster.allreduce(1, "w", filled(100));
  cluster.run();  // Host a is complete, so its request goes to the home host.
  cluster.withdraw(leaving);
  cluster.run();
  EXPECT_EQ(leaving.error(), "\"w\" was withdrawn.");

  Calls calls{&staying, &cluster.allreduce(2, "w", filled(4))};
  cluster.run();
  EXPECT_FALSE(staying.is_done());

  calls.push_back(&cluster.allreduce(1, "w", filled(2)));
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(7)));
}

TEST_P(Matching, AWithdrawalAfterTheMatchHasNoEffect) {
  const Calls calls = cluster.allreduce_all("w", {filled(1), filled(2), filled(4)});
  cluster.run([](const SeenMessage& seen) {
    return seen.is(Message::kAnswer) || seen.is(Message::kHostAnswer);
  });
  for (const Call* call : calls) cluster.withdraw(*call);
  cluster.run();
  EXPECT_GT(cluster.count(Message::kHostWithdrawal), 0U);
  EXPECT_TRUE(all_have(calls, filled(7)));
}

TEST_P(Matching, NobodyWaitsForARankThatHasCalledJoin) {
  const Calls calls{&cluster.allreduce(0, "w", filled(1)), &cluster.allreduce(2, "w", filled(4))};
  cluster.run();
  const Call& joined = cluster.join(1);
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(5)));
  EXPECT_FALSE(joined.is_done());
}

TEST_P(Matching, AnAverageCountsAHostThatHasCalledJoinAsZero) {
  cluster.join(2);
  Request average = cluster.request(Kind::kAllReduce, "w");
  average.signature.op = Op::kAverage;
  const Calls calls = cluster.submit_all(average, {filled(2), filled(4)});
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(2)));
}

TEST_P(Matching, JoinEndsWithTheLastRankAndAllAreNeededAgain) {
  Calls joins;
  for (const uint32_t rank : {2U, 0U, 1U}) {
    joins.push_back(&cluster.join(rank));
    cluster.run();
  }
  EXPECT_TRUE(all_have(joins, {1}));

  Calls calls = cluster.allreduce_all("w", {filled(1), filled(2)});
  cluster.run();
  EXPECT_FALSE(calls[0]->is_done());
  calls.push_back(&cluster.allreduce(2, "w", filled(4)));
  cluster.run();
  EXPECT_TRUE(all_have(calls, filled(7)));
}

TEST_P(Matching, ABroadcastFromARankThatHasCalledJoinIsRefused) {
  cluster.join(2);
  Request broadcast = cluster.request(Kind::kBroadcast, "w");
  broadcast.signature.root = 2;
  const Calls calls = cluster.submit_all(broadcast, {filled(0), filled(0)});
  cluster.run();
  for (const Call* call : calls) {
    EXPECT_EQ(call->error(), "\"w\" must come from rank 2, which has called join().");
  }
}

TEST(MatchClient, SmallTensorsBeyondTheEagerBudgetGetAPlan) {
  Cluster cluster("ab");
  const Floats ones(1024, 1);  // 64 of these fill the budget.
  const auto pushes_for = [&](int tensors) {
    const size_t before = cluster.count(Message::kPush);
    Calls calls;
    for (int i = 0; i < tensors; ++i) {
      for (const Call* call : cluster.allreduce_all(std::to_string(i), {ones, ones})) {
        calls.push_back(call);
      }
    }
    cluster.run();
    EXPECT_TRUE(all_have(calls, Floats(ones.size(), 2)));
    return cluster.count(Message::kPush) - before;
  };
  EXPECT_GT(pushes_for(65), 0U);
  EXPECT_EQ(pushes_for(64), 0U);  // The answers have given the budget back.
}

}  // namespace
}  // namespace bps::test

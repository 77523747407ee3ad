// Operations of one rank that need no match: stored values, and accesses to slots.
#include <gtest/gtest.h>

#include "tests/support/native/cluster.h"

namespace bps::test {
namespace {

// More than one message holds, so a value travels in pieces and a partition in fragments.
constexpr size_t kOversized = kMaxPayload / sizeof(float) + 1000;

const Call& use_store(Cluster& cluster, uint32_t rank, Kind kind, uint64_t key, Floats tensor) {
  Request request = cluster.request(kind, "value");
  request.key = key;
  const Call& call = cluster.submit(rank, request, std::move(tensor));
  cluster.run();
  return call;
}

TEST(Store, AGetReturnsTheLatestValueOfItsKey) {
  Cluster cluster("a", "x");
  const Floats large = random_tensors(1, kOversized)[0];
  EXPECT_TRUE(use_store(cluster, 0, Kind::kPut, 1, large).is_done());
  use_store(cluster, 0, Kind::kPut, 2, large);
  use_store(cluster, 0, Kind::kPut, 2, {7});
  EXPECT_TRUE(all_have({&use_store(cluster, 0, Kind::kGet, 1, Floats(kOversized))}, large));
  EXPECT_TRUE(all_have({&use_store(cluster, 0, Kind::kGet, 2, Floats(1))}, {7}));
}

TEST(Store, AGetFailsUnlessTheKeyHasAValueOfThatSize) {
  for (const uint64_t key : {1U, 2U}) {
    Cluster cluster("a", "x");
    use_store(cluster, 0, Kind::kPut, 1, {7});
    EXPECT_THROW(use_store(cluster, 0, Kind::kGet, key, Floats(2)), Failure) << key;
  }
}

const Call& access_slot(Cluster& cluster, uint32_t rank, Service service, float value) {
  Request request = cluster.request(Kind::kAccess, "weights");
  request.spec.service = service;
  request.partition_bytes = kOversized * sizeof(float);
  const Call& call = cluster.submit(rank, request, Floats(kOversized, value));
  cluster.run();
  return call;
}

TEST(SlotAccess, RanksShareWeightsThatTravelInFragments) {
  Cluster cluster("ab", "xy");
  EXPECT_TRUE(all_have({&access_slot(cluster, 0, Service::kSeed, 1)}, Floats(kOversized, 1)));
  EXPECT_TRUE(all_have({&access_slot(cluster, 1, Service::kAdd, 2)}, Floats(kOversized, 3)));
  EXPECT_GT(cluster.count(Message::kFragment), 0U);
}

TEST(SlotAccess, TheLossOfAServerThatHoldsWeightsEndsTheJob) {
  Cluster cluster("ab", "xy");
  access_slot(cluster, 0, Service::kSeed, 1);
  cluster.lose_server(2);
  cluster.lose_server(3);
  EXPECT_THROW(cluster.run(), Failure);
}

}  // namespace
}  // namespace bps::test

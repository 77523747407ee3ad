// Accesses to slots, which are operations of one rank that need no match.
#include <gtest/gtest.h>

#include "tests/support/native/cluster.h"

namespace bps::test {
namespace {

// More than one message holds, so a partition travels in fragments.
constexpr size_t kOversized = kMaxPayload / sizeof(float) + 1000;

const Call& access_slot(Cluster& cluster, uint32_t rank, Service service, float value) {
  Request request = cluster.request(Kind::kAccess, "error");
  request.spec.service = service;
  request.partition_bytes = kOversized * sizeof(float);
  const Call& call = cluster.submit(rank, request, Floats(kOversized, value));
  cluster.run();
  return call;
}

TEST(SlotAccess, ARankReadsWhatAnotherHasWritten) {
  Cluster cluster("ab", "xy");
  EXPECT_TRUE(access_slot(cluster, 0, Service::kWrite, 1).is_done());
  EXPECT_TRUE(all_have({&access_slot(cluster, 1, Service::kRead, 2)}, Floats(kOversized, 1)));
  EXPECT_GT(cluster.count(Message::kFragment), 0U);
}

}  // namespace
}  // namespace bps::test

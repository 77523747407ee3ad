// Merging match requests.
#include "ps_core/protocol/match_request.h"

#include <gtest/gtest.h>

#include "transports/wire.h"

namespace bps::test {
namespace {

// The merged request of ranks that all have different shapes.
MatchRequest merge_disagreeing(int32_t ranks, size_t splits) {
  MatchRequest merged;
  for (int32_t rank = 0; rank < ranks; ++rank) {
    MatchRequest own;
    own.variants.push_back({{}, rank});
    own.variants[0].signature.shape = {rank};
    own.variants[0].signature.splits.resize(splits);
    merged.merge(own);
  }
  return merged;
}

TEST(MatchRequest, StopsGrowingAndFitsInAMessageWhenEveryRankDisagrees) {
  for (const size_t splits : {0U, 1024U}) {
    const MatchRequest merged = merge_disagreeing(1024, splits);
    EXPECT_EQ(Writer(merged).size(), Writer(merge_disagreeing(512, splits)).size());
    EXPECT_LT(Writer(merged).size(), kMaxPayload);
    EXPECT_NE(merged.refusal().find("rank 0 has (0,), rank 1 has (1,)"), std::string::npos);
  }
}

}  // namespace
}  // namespace bps::test

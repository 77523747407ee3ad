// The header's views. Their bytes are the wire format, so each is compared with the raw fields.
#include "ps_core/protocol/header.h"

#include <gtest/gtest.h>

namespace bps {
namespace {

// The four fields that the views share.
auto shared_fields(const Header& header) {
  return std::array<uint64_t, 4>{header.detail, header.chunk, header.id, header.extra};
}
using SharedFields = std::array<uint64_t, 4>;

TEST(Header, EachViewUsesItsFieldsOfTheWireFormat) {
  EXPECT_EQ(shared_fields(Hello{7, 8, 9}.header()), (SharedFields{0, 8, 7, 0}));
  EXPECT_EQ(shared_fields(Fragment{7, 8}.header()), (SharedFields{0, 0, 7, 8}));
  EXPECT_EQ(shared_fields(JoinCount{7}.header(Message::kJoined)), (SharedFields{0, 0, 7, 0}));
  EXPECT_EQ(shared_fields(Answer{7, MatchOutcome::kRefusal}.header(Message::kAnswer)),
            (SharedFields{2, 0, 7, 0}));
}

TEST(Header, AChunkKeepsItsKeyOnTheWayThereAndBack) {
  Header header{Message::kPush};
  ChunkKey{7, 8}.write(header);
  Route{3, 2, 1, true, false, true, true}.write(header);
  EXPECT_EQ(shared_fields(header), (SharedFields{0b1101, 8, 7, 0x3'00002'00001}));
  Packing{false, true}.write(header);
  EXPECT_EQ(shared_fields(header), (SharedFields{0b10'1101, 8, 7, 0x3'00002'00001}));
  SiteResult{500}.write(header);
  Packing{true, false}.write(header);
  EXPECT_EQ(shared_fields(header), (SharedFields{0b01'1101, 8, 7, 500}));
  HostResult{40, 0x600, 0x9a}.write(header);
  EXPECT_EQ(shared_fields(header), (SharedFields{40, 8, 7, 0x600'9a}));
  const HostResult result = HostResult::of(header);
  EXPECT_EQ(std::tuple(result.density, result.waited_ns, result.size_on_link),
            std::tuple(40, 0x600U, 0x9a));
}

TEST(Header, ARouteHoldsTheLargestValuesOfItsFields) {
  Header header;
  Route{0xffffff, 0xfffff, 0xffffe, false, true, false}.write(header);
  const Route route = Route::of(Header::from(header.label()));
  EXPECT_EQ(std::tuple(route.destination, route.hosts, route.ranks_here),
            std::tuple(0xffffffU, 0xfffffU, 0xffffeU));
  EXPECT_EQ(std::tuple(route.shared_hosts, route.whole_job, route.wants_result),
            std::tuple(false, true, false));
}

}  // namespace
}  // namespace bps

// The RDMA van's registered memory: when it is short, when peers are lost, and how it is granted.
#include <gtest/gtest.h>

#include <set>
#include <system_error>

#include "tests/support/native/rail.h"
#include "transports/pool.h"
#include "transports/rdma/grants.h"

namespace bps::test {
namespace {

using rdma::Arena;

constexpr size_t kPage = 4096;

struct Books final : Arena::Registrar {
  void add(const Slab& slab, bool /*peers_write*/) override {
    if (registered + slab.size > limit) throw std::system_error(ENOMEM, std::generic_category());
    registered += slab.size;
  }
  void remove(const Slab& slab) override { registered -= slab.size; }
  void on_refused(const std::exception& /*error*/) override { ++refusals; }

  size_t limit = SIZE_MAX;
  size_t registered = 0;
  int refusals = 0;
};

TEST(Arena, SettlesForWhatTheSystemGrants) {
  Books books;
  books.limit = 60 * kPage;
  std::vector<Buffer> taken;  // They outlive the arena.
  Arena arena({kPage, 8, false, size_t{1} << 30}, books);
  for (Buffer buffer; !(buffer = arena.take(kPage + 1)).empty();) taken.push_back(buffer);
  EXPECT_EQ(books.registered, (8 + 32 + 16) * kPage);
  EXPECT_EQ(taken.size(), books.registered / (2 * kPage));
  EXPECT_EQ(books.refusals, 1);
  std::set<std::byte*> addresses;
  for (const Buffer& buffer : taken) addresses.insert({buffer.data(), buffer.data() + kPage});
  EXPECT_EQ(addresses.size(), 2 * taken.size());
}

TEST(Arena, KeptBuffersAlwaysLeaveRoomForTheLargest) {
  Books books;
  Arena arena({kPage, 16, true, 200 * kPage}, books);
  std::vector<Buffer> kept;
  for (size_t i = 0; i < 1000; ++i) {
    const Buffer buffer = arena.take(i % 2 == 0 ? 16 * kPage : 1 + i * 997 % 30000);
    ASSERT_FALSE(buffer.empty()) << i;
    if (arena.can_spare(buffer)) kept.push_back(buffer);
  }
  EXPECT_GT(kept.size(), 5U);
  EXPECT_LE(books.registered, 200 * kPage);
}

TEST(Arena, GrowsByWhatIsStranded) {
  Books books;
  Arena arena({kPage, 16, false, 16 * kPage}, books);
  const Buffer stranded = arena.take(16 * kPage);
  EXPECT_TRUE(arena.take(1).empty());
  arena.set_stranded(16 * kPage);
  EXPECT_FALSE(arena.take(16 * kPage).empty());
}

TEST(Landings, LostPeersNeitherUseUpTheMemoryNorReachALaterPayload) {
  constexpr size_t kLimit = size_t{8} << 20;
  Books books;
  rdma::Landings landings(kLimit, books);
  std::set<std::byte*> given_up;
  std::vector<uint32_t> ids;
  for (int loss = 0; loss < 200; ++loss) {
    Buffer buffer = landings.take(kMaxPayload);
    ASSERT_FALSE(buffer.empty()) << loss;
    ASSERT_TRUE(given_up.insert(buffer.data()).second);
    landings.quarantine(ids.emplace_back(landings.open({0, 0, std::move(buffer)})));
    ASSERT_LE(books.registered, 2 * kLimit);
  }
  const uint32_t live = landings.open({1, 0, landings.take(kMaxPayload)});
  for (std::byte* late : given_up) *late = std::byte{1};
  for (const uint32_t late : ids) EXPECT_EQ(landings.on_landed(late), nullptr);
  EXPECT_EQ(*landings[live].buffer.data(), std::byte{0});
  EXPECT_NE(landings.on_landed(live), nullptr);
}

TEST(Landings, AnAnnouncedPayloadFindsRoomAlthoughStandingGrantsHaveAllThatTheSystemAllows) {
  Books books;
  books.limit = size_t{10} << 20;
  rdma::Landings landings(size_t{112} << 20, books);
  for (Buffer buffer; !(buffer = landings.take_standing(kMaxPayload)).empty();) {
    landings.open({0, 0, buffer});
  }
  EXPECT_EQ(books.refusals, 1);
  EXPECT_FALSE(landings.take(kMaxPayload).empty());
}

TEST(Landings, AWrittenOffIdIsNeverGivenAgain) {
  Books books;
  rdma::Landings landings(size_t{2} << 20, books);
  const uint32_t late = landings.open({0, 0, landings.take(kMaxPayload)});
  landings.quarantine(late);
  for (int i = 0; i < 10'000; ++i) {
    const uint32_t id = landings.open({0, 0, landings.take(1)});
    ASSERT_NE(id, late);
    landings.close(id);
  }
}

TEST(Arena, GetsANewReserveOnceTheWrittenOffOneIsEmpty) {
  Books books;
  books.limit = 16 * kPage;
  Arena arena({kPage, 16, true, 16 * kPage}, books);
  Buffer neighbour = arena.take(kPage);
  arena.write_off(arena.take(kPage));
  EXPECT_TRUE(arena.take(kPage).empty());
  neighbour = Buffer();
  EXPECT_FALSE(arena.take(16 * kPage).empty());
}

// The receiving end of a link, whose sender is one round trip away.
class Granting : public testing::Test {
 protected:
  Granting() {
    hub.links = 1;
    for (int path = 0; path < 3; ++path) grants.add_path(0);
  }

  static rdma::Rails one_rail() {
    rdma::Rails rails;
    rails.push_back(std::make_unique<MockRail>());
    return rails;
  }

  // The sender sends `count` messages before any new grant reaches it. Returns how many had to
  // wait.
  size_t round_trip(size_t count, uint32_t size = 100'000) {
    const size_t ready = std::exchange(unused, 0);
    std::deque<rdma::Incoming> messages(count, {{}, size, {}, true});
    for (size_t i = 0; i < count; ++i) grants.on_announced(messages[i], i >= ready);
    EXPECT_TRUE(grants.update());
    for (const rdma::Incoming& message : messages) {
      const uint32_t id = message.landing.value_or(0);
      const rdma::Landing& landing = *hub.landings().on_landed(id);
      EXPECT_GE(landing.buffer.size(), size);
      ++by_path.at(landing.path);
      grants.on_landed(landing);
      hub.landings().close(id);
    }
    unused = hub.landings().expected();
    return count - std::min(count, ready);
  }

  Pool pool;
  rdma::Hub hub{one_rail(), pool, size_t{256} << 20};
  rdma::Grants grants{hub, 0};
  size_t unused = 0;  // The standing grants.
  std::array<size_t, 3> by_path{};
};

TEST_F(Granting, StandingGrantsFollowWhatARoundTripCarries) {
  for (const size_t count : {40U, 5U, 100U}) {
    size_t waited = 0;
    for (int i = 0; i < 400; ++i) waited += round_trip(count);
    EXPECT_LT(waited, 400 * count / 15);
    EXPECT_LE(unused, count + 1);
  }
  EXPECT_EQ(by_path[0], 0U);
  EXPECT_NEAR(static_cast<double>(by_path[1]) / static_cast<double>(by_path[2]), 1, 0.01);
}

TEST_F(Granting, AMessageNeverTakesAGrantThatIsTooSmall) {
  for (const uint32_t size : {9000U, 500'000U, 9000U, 40'000U}) round_trip(70, size);
}

TEST_F(Granting, ManyLinksShareTheMemoryForStandingGrants) {
  hub.links = 100;
  for (int i = 0; i < 10; ++i) round_trip(40);
  EXPECT_EQ(unused, hub.landings().standing_limit() / 100 / (size_t{128} << 10));
}

}  // namespace
}  // namespace bps::test

// The hash map that stores a table's rows, beside std::map.
#include "ps_core/tables/row_map.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace bps {
namespace {

uint64_t tag_of(int64_t id) { return id_hash(id) & UINT32_MAX; }

// Undoes id_hash(), so that a test can choose an id's tag.
int64_t id_with_hash(uint64_t bits) {
  bits = (bits ^ bits >> 31 ^ bits >> 62) * 0x319642b2d24d8ec3;
  bits = (bits ^ bits >> 27 ^ bits >> 54) * 0x96de1b173f119089;
  return static_cast<int64_t>(bits ^ bits >> 30 ^ bits >> 60);
}

std::vector<int64_t> scan_all(const RowMap& map, size_t piece_rows) {
  std::vector<int64_t> ids;
  for (uint64_t tag = 0; tag != RowMap::kEndOfTags;) {
    std::vector<uint32_t> slots;
    tag = map.scan(tag, piece_rows, slots);
    for (const uint32_t slot : slots) ids.push_back(map.id(slot));
  }
  return ids;
}

void expect_equal(const RowMap& map, const std::map<int64_t, uint32_t>& expected) {
  ASSERT_EQ(map.size(), expected.size());
  const std::vector<int64_t> ids = scan_all(map, 7);
  EXPECT_TRUE(std::is_sorted(ids.begin(), ids.end(),
                             [](int64_t a, int64_t b) { return tag_of(a) < tag_of(b); }));
  ASSERT_EQ(ids.size(), expected.size());
  std::map<int64_t, uint32_t> found;
  for (const int64_t id : ids) {
    const uint32_t slot = map.find(id);
    ASSERT_NE(slot, RowMap::kAbsent);
    found[id] = map.stamp(slot);
    ASSERT_EQ(load<uint32_t>(map.values(slot)), map.stamp(slot));
    ASSERT_EQ(load<uint32_t>(map.state(slot)), ~map.stamp(slot));
  }
  EXPECT_EQ(found, expected);
}

// The map grows, shrinks and grows again. Its rows are so wide that they fill many blocks.
void change_at_random(const std::vector<int64_t>& ids) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  RowMap map(1001, 3);
  map.reset_states(600);
  std::map<int64_t, uint32_t> expected;
  for (const uint32_t percent_kept : {90U, 5U, 60U}) {
    for (size_t change = 0; change < 3 * ids.size(); ++change) {
      const int64_t id = ids[random() % ids.size()];
      uint32_t slot = map.find(id);
      ASSERT_EQ(slot != RowMap::kAbsent, expected.count(id) != 0);
      if (random() % 100 >= percent_kept) {
        if (expected.erase(id) != 0) map.erase(slot);
        continue;
      }
      if (slot == RowMap::kAbsent) {
        slot = map.insert(id);
        ASSERT_EQ(load<uint32_t>(map.state(slot)), 0U);
      }
      const uint32_t value = expected[id] = static_cast<uint32_t>(random());
      map.set_stamp(slot, value);
      store(map.values(slot), value);
      store(map.state(slot), ~value);
    }
    expect_equal(map, expected);
  }
}

TEST(RowMap, AgreesWithStdMap) {
  std::vector<int64_t> ids{INT64_MIN, INT64_MAX};
  for (int64_t id = -1000; id < 1000; ++id) ids.push_back(id);
  change_at_random(ids);
}

TEST(RowMap, AgreesWithStdMapWhenIdsShareTheLowestAndHighestTags) {
  std::vector<int64_t> ids;
  for (const uint64_t tag : {0U, 1U, UINT32_MAX - 1, UINT32_MAX}) {
    for (uint64_t high = 0; high < 200; ++high) ids.push_back(id_with_hash(high << 32 | tag));
    ASSERT_EQ(tag_of(ids.back()), tag);
  }
  change_at_random(ids);
}

TEST(RowMap, AScanMeetsEachLastingRowOnceWhileOthersComeAndGo) {
  constexpr int64_t kLasting = 300;
  RowMap map(4, 0);
  for (int64_t id = 0; id < kLasting; ++id) map.insert(id);
  std::vector<int> meetings(kLasting);
  int64_t passing = -1;
  for (uint64_t tag = 0; tag != RowMap::kEndOfTags;) {
    std::vector<uint32_t> slots;
    tag = map.scan(tag, 40, slots);
    for (const uint32_t slot : slots) {
      if (map.id(slot) >= 0) ++meetings[static_cast<size_t>(map.id(slot))];
    }
    for (int added = 0; added < 40; ++added) map.insert(passing--);
    for (int64_t id = passing + 1; id <= passing + 40; id += 2) map.erase(map.find(id));
  }
  EXPECT_EQ(meetings, std::vector<int>(kLasting, 1));
}

TEST(RowMap, ACopyThatIsFilledFromAScanHasTheSameOrderAndKeepsTheBoundOnMemory) {
  constexpr int64_t kRows = 10000;
  constexpr size_t kValueBytes = 16;
  RowMap original(kValueBytes, 0);
  for (int64_t id = 0; id < kRows; ++id) original.insert(id);
  RowMap copy(kValueBytes, 200);
  for (const int64_t id : scan_all(original, 100)) copy.insert(id);
  EXPECT_EQ(scan_all(copy, 33), scan_all(original, 100));
  for (const RowMap* map : {&original, &copy}) {
    EXPECT_LE(map->bytes(), kRows * (kValueBytes + RowMap::kMostOverhead));
  }
}

}  // namespace
}  // namespace bps

// One shard of a table: admission, expiry, copies and the undo logs.
#include "ps_core/tables/shard.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace bps {
namespace {

// The ids of shard 0, by their numbers.
int64_t id_at(size_t number) {
  static std::vector<int64_t> ids;
  for (int64_t id = ids.empty() ? 0 : ids.back() + 1; ids.size() <= number; ++id) {
    if (shard_of(id) == 0) ids.push_back(id);
  }
  return ids[number];
}

// Its rows have one float, which starts as zero.
TableSpec spec_with(uint32_t admit_after, uint32_t expire_after) {
  TableSpec spec;
  spec.width = 1;
  spec.admit_after = admit_after;
  spec.expire_after = expire_after;
  return spec;
}

// With SGD, this adds 1 to each of the rows.
void step(Shard& shard, const std::set<size_t>& numbers, Rule::Kind kind = Rule::kSgd) {
  Rule rule{kind, 1};
  rule.momentum = rule.eps = rule.rate1 = rule.rate2 = 0.5;
  std::vector<int64_t> ids;
  ids.reserve(numbers.size());
  for (const size_t number : numbers) ids.push_back(id_at(number));
  std::vector<float> gradients(ids.size(), -1);
  shard.step(rule, ids, gradients.data());
}

std::optional<float> value_of(const Shard& shard, size_t number) {
  const uint32_t slot = shard.find(id_at(number));
  if (slot == RowMap::kAbsent) return std::nullopt;
  return load<float>(shard.rows().values(slot));
}

// All that a shard knows, as the bytes of its pieces. Pieces without a row are left out.
std::string contents_of(const Shard& shard, Shard* copy = nullptr) {
  Pool pool;
  std::string contents = std::to_string(shard.steps());
  for (uint64_t cursor = 0; cursor != Scan::kEnd;) {
    const Buffer piece = shard.scan({cursor, 0, /*only_values=*/false}, pool);
    const auto header = load<PieceHeader>(piece.data());
    if (header.count != 0) contents.append(reinterpret_cast<char*>(piece.data()), piece.size());
    if (copy != nullptr) copy->load_piece(piece);
    cursor = header.next;
  }
  return contents;
}

void change_at_random(Shard& shard, uint32_t seed) {
  constexpr size_t kIds = 12;
  std::mt19937 random(seed);
  const size_t choice = random() % 8;
  if (choice == 0) return shard.remove(id_at(random() % kIds));
  if (choice == 1) return store(shard.change(id_at(random() % kIds), true), 7.0F);
  if (choice == 2) return static_cast<void>(shard.count());
  const auto kind = choice == 3 ? static_cast<Rule::Kind>(random() % 6) : Rule::kAdagrad;
  step(shard, {random() % kIds, random() % kIds, random() % kIds, random() % kIds}, kind);
}

TEST(Shard, AdmitsARowWithItsThirdGradientAndAppliesOnlyThatOne) {
  const TableSpec spec = spec_with(3, 0);
  Shard shard(spec, 0, 0);
  step(shard, {0, 1});
  step(shard, {});
  step(shard, {0});
  EXPECT_EQ(shard.count(), 0U);
  step(shard, {0, 1});
  EXPECT_EQ(value_of(shard, 0), 1);
  EXPECT_EQ(value_of(shard, 1), std::nullopt);
  shard.remove(id_at(1));  // Its count starts again.
  step(shard, {0, 1});
  EXPECT_EQ(value_of(shard, 0), 2);
  EXPECT_EQ(shard.count(), 1U);
}

TEST(Shard, ARowExpiresAfterItsTermAndThenStartsAnew) {
  const TableSpec spec = spec_with(1, 2);
  Shard shard(spec, 0, 0);
  step(shard, {0, 1});
  step(shard, {1});
  EXPECT_EQ(value_of(shard, 0), 1);
  step(shard, {1});
  EXPECT_EQ(value_of(shard, 0), std::nullopt);
  step(shard, {0, 1});
  EXPECT_EQ(value_of(shard, 0), 1);
  EXPECT_EQ(value_of(shard, 1), 4);
}

TEST(Shard, ExpiredRowsAndCandidatesAreFreedWithoutBeingAskedFor) {
  const TableSpec spec = spec_with(2, 4);
  Shard shard(spec, 0, 0);
  step(shard, {0, 1, 2, 3, 4, 5, 6, 7});
  step(shard, {0, 1, 2, 3});
  for (int idle = 0; idle < 8; ++idle) step(shard, {});
  EXPECT_EQ(shard.bytes(), 0U);
}

TEST(Shard, ACopyThatIsLoadedFromAScanKeepsTheSameBits) {
  const TableSpec spec = spec_with(2, 5);
  Shard original(spec, 0, 0);
  for (uint32_t seed = 0; seed < 300;) {
    Shard copy(spec, 0, original.steps());
    contents_of(original, &copy);
    for (const uint32_t end = seed + 15; seed < end; ++seed) {
      change_at_random(original, seed);
      change_at_random(copy, seed);
      ASSERT_EQ(contents_of(copy), contents_of(original)) << seed;
    }
  }
}

TEST(Shard, RewindingRestoresRowsStatesAndCandidates) {
  for (const TableSpec& spec : {spec_with(1, 0), spec_with(2, 0), spec_with(3, 4)}) {
    std::mt19937 random(spec.admit_after);
    Shard shard(spec, 0, 0);
    std::map<uint32_t, std::string> at_marks;
    for (uint32_t turn = 0; turn < 600; ++turn) {
      const size_t choice = random() % 10;
      if (choice == 0 || at_marks.empty()) {
        shard.mark(turn);
        at_marks[turn] = contents_of(shard);
      }
      const auto mark = std::next(at_marks.begin(), static_cast<int>(random() % at_marks.size()));
      if (choice == 1) {
        shard.rewind(mark->first);
        ASSERT_EQ(contents_of(shard), mark->second) << turn;
        at_marks.erase(std::next(mark), at_marks.end());
      } else if (choice == 2) {
        shard.release_below(mark->first);
        at_marks.erase(at_marks.begin(), mark);
      } else if (choice == 3 && std::next(mark) != at_marks.end()) {
        shard.merge(mark->first);
        ASSERT_FALSE(shard.has_mark(mark->first));
        at_marks.erase(mark);
      } else {
        change_at_random(shard, turn);
      }
    }
  }
}

TEST(Shard, AnUndoLogStopsGrowingOnceItHasEachRowAndIsFreedOnRelease) {
  const TableSpec spec = spec_with(1, 0);
  Shard shard(spec, 0, 0);
  step(shard, {0, 1});
  const size_t without_log = shard.bytes();
  shard.mark(1);
  for (int steps = 0; steps < 2; ++steps) step(shard, {0, 1});
  const size_t with_log = shard.bytes();
  EXPECT_GT(with_log, without_log);
  for (int steps = 0; steps < 10; ++steps) step(shard, {0, 1});
  EXPECT_EQ(shard.bytes(), with_log);
  shard.release_below(2);
  EXPECT_FALSE(shard.has_mark(1));
  EXPECT_EQ(shard.bytes(), without_log);
}

TEST(Shard, MergedUndoLogsDoNotPileUp) {
  const TableSpec spec = spec_with(1, 0);
  Shard shard(spec, 0, 0);
  step(shard, {0, 1}, Rule::kAdagrad);
  const std::string at_mark = contents_of(shard);
  shard.mark(1);
  shard.mark(2);
  for (uint32_t mark = 3; mark < 2000; ++mark) {
    shard.remove(id_at(mark - 1));
    step(shard, {0, mark}, mark % 100 < 50 ? Rule::kAdagrad : Rule::kAdam);
    shard.mark(mark);
    shard.merge(mark - 1);
    ASSERT_LT(shard.bytes(), 8000U) << mark;  // All logs together would take over 400,000 bytes.
  }
  shard.rewind(1);
  EXPECT_EQ(contents_of(shard), at_mark);
}

// Returns the most bytes that a shard of two rows takes during 2000 calls of `change` after a mark.
// It also checks that the shard can still go back, there and to a second mark halfway.
template <typename Change>
size_t peak_bytes(const TableSpec& spec, Change change) {
  Shard shard(spec, 0, 0);
  for (int steps = 0; steps < 2; ++steps) step(shard, {0, 1}, Rule::kAdagrad);
  const std::string at_mark = contents_of(shard);
  shard.mark(1);
  size_t peak = 0;
  std::string halfway;
  for (size_t turn = 0; turn < 2000; ++turn) {
    if (turn == 1000) {
      halfway = contents_of(shard);
      shard.mark(2);
    }
    change(shard, turn);
    peak = std::max(peak, shard.bytes());
  }
  shard.rewind(2);
  EXPECT_EQ(contents_of(shard), halfway);
  shard.rewind(1);
  EXPECT_EQ(contents_of(shard), at_mark);
  return peak;
}

TEST(Shard, AnUndoLogDoesNotGrowWithRepeatedChangesOrWithIdsThatComeAndGo) {
  constexpr size_t kBound = 8000;  // One entry for each change would take over 100,000 bytes.
  const auto assign = [](Shard& shard, size_t) { store(shard.change(id_at(0), true), 7.0F); };
  EXPECT_LT(peak_bytes(spec_with(1, 0), assign), kBound);
  const auto remove_and_train = [](Shard& shard, size_t) {
    shard.remove(id_at(0));
    step(shard, {0}, Rule::kAdagrad);
  };
  EXPECT_LT(peak_bytes(spec_with(1, 0), remove_and_train), kBound);
  const auto change_rule = [](Shard& shard, size_t turn) {
    step(shard, {0}, turn % 2 == 0 ? Rule::kAdam : Rule::kAdagrad);
  };
  EXPECT_LT(peak_bytes(spec_with(1, 0), change_rule), kBound);
  // Each id is a candidate, then a row, and then expires.
  const auto pass_through = [](Shard& shard, size_t turn) { step(shard, {turn, turn + 1}); };
  EXPECT_LT(peak_bytes(spec_with(2, 2), pass_through), kBound);
}

}  // namespace
}  // namespace bps

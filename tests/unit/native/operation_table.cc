// A rank's table of operations in flight. Nothing here waits, so one thread is enough.
#include "ps_core/ops/operation_table.h"

#include <gtest/gtest.h>

#include "tests/support/native/clock.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

class OperationTableTest : public testing::Test {
 protected:
  using Events = std::vector<std::pair<uint64_t, int64_t>>;
  static constexpr std::chrono::milliseconds kNoWait{0};

  OperationTableTest() { reset_clock(); }

  // A sum of 100 bytes, by rank 0.
  std::shared_ptr<Operation> make(const std::string& name, std::vector<int32_t> ranks = {0, 1, 2},
                                  size_t piece_bytes = 0) {
    Request request;
    request.name = name;
    request.signature.shape = {static_cast<int64_t>(tensor.size())};
    request.group = std::make_shared<Group>(topology, std::move(ranks));
    request.input = request.output = tensor.data();
    request.output_bytes = tensor.size();
    request.piece_bytes = piece_bytes;
    return std::make_shared<Operation>(std::move(request), topology, 0);
  }
  std::shared_ptr<Operation> opened(const std::string& name) {
    auto operation = make(name);
    table.open({operation});
    return operation;
  }
  // The message with which the table refuses these operations. Empty if it takes them.
  std::string refusal_of(const Operations& operations) {
    try {
      table.open(operations);
    } catch (const Failure& failure) {
      return failure.what();
    }
    return "";
  }
  // The callback ids and pieces that the table has reported since the last call.
  Events take_events() {
    std::vector<OperationTable::Completion> reported;
    table.wait_for_completions(reported, kNoWait);
    Events events;
    for (const auto& [id, piece] : reported) events.emplace_back(id, piece);
    return events;
  }

  const Topology topology = topology_of("abc", "");
  std::array<std::byte, 100> tensor{};
  OperationTable table;
};

TEST_F(OperationTableTest, ANameIsTakenUntilItsOperationCompletes) {
  const auto first = opened("w");
  EXPECT_EQ(refusal_of({make("w")}).find("\"w\" is already in flight."), 0U);
  EXPECT_EQ(table.in_flight(Group::kWholeJob, "w"), first);
  EXPECT_FALSE(table.wait_done(*first, kNoWait));

  table.complete(*first);
  EXPECT_TRUE(table.wait_done(*first, kNoWait));
  EXPECT_FALSE(first->failure);
  EXPECT_GT(opened("w")->sequence, first->sequence);
}

TEST_F(OperationTableTest, EachGroupHasItsOwnNames) {
  opened("w");
  EXPECT_EQ(refusal_of({make("w", {0, 1})}), "");
  EXPECT_NE(refusal_of({make("w", {0, 1})}), "");
}

TEST_F(OperationTableTest, ABatchIsOpenedWholeOrNotAtAll) {
  const auto taken = opened("b");
  EXPECT_NE(refusal_of({make("a"), make("b"), make("c")}), "");
  EXPECT_EQ(table.in_flight(Group::kWholeJob, "a"), nullptr);
  EXPECT_EQ(table.in_flight(Group::kWholeJob, "b"), taken);
  EXPECT_EQ(refusal_of({make("a"), make("c")}), "");
}

TEST_F(OperationTableTest, AShutdownRefusesNewOperationsAndLetsTheOthersFinish) {
  const auto running = opened("w");
  table.close();
  EXPECT_EQ(refusal_of({make("v")}), "This rank has shut down.");
  EXPECT_FALSE(running->done);
}

TEST_F(OperationTableTest, AFailureEndsEveryOperationAndNamesIt) {
  const Operations running{opened("a"), opened("b")};
  table.close(Failure(Cause::kPeerLost, "Rank 2 is lost."));
  for (const auto& operation : running) {
    ASSERT_TRUE(operation->done && operation->failure);
    EXPECT_EQ(operation->failure->cause(), Cause::kPeerLost);
    EXPECT_EQ(operation->failure->what(),
              "Rank 2 is lost. This rank was exchanging \"" + operation->name + "\".");
  }
  EXPECT_EQ(refusal_of({make("c")}), "Rank 2 is lost.");
}

TEST_F(OperationTableTest, ReportsEachPieceOfTheOutputOnceItIsFullAndThenTheEnd) {
  const auto operation = make("w", {0, 1, 2}, 40);
  table.open({operation});
  table.follow(*operation, 7);
  operation->make_room({});
  table.fill(*operation, 30, 70);
  EXPECT_EQ(take_events(), (Events{{7, 1}, {7, 2}}));
  table.fill(*operation, 0, 30);
  table.complete(*operation);
  EXPECT_EQ(take_events(), (Events{{7, 0}, {7, OperationTable::kEnded}}));
}

TEST_F(OperationTableTest, ReportsTheEndOfAnOperationThatWasDoneBeforeAnybodyAsked) {
  const auto operation = opened("w");
  table.complete(*operation);
  table.follow(*operation, 7);
  EXPECT_EQ(take_events(), (Events{{7, OperationTable::kEnded}}));
}

// The scheduler compares these counts between ranks, to find the rank that is behind.
TEST_F(OperationTableTest, AWithdrawnOperationDoesNotCountAsACall) {
  table.complete(*opened("w"));
  const auto second = opened("w");
  EXPECT_EQ(table.status_of(Group::kWholeJob, "w").calls, 2U);
  table.complete_withdrawn(*second);
  EXPECT_TRUE(second->withdrawn);
  EXPECT_EQ(table.status_of(Group::kWholeJob, "w").calls, 1U);
}

TEST_F(OperationTableTest, ItsStatusNamesWhatTheRankHasLongBeenWaitingFor) {
  table.mark_needed(*opened("other"));
  EXPECT_EQ(table.status_of(Group::kWholeJob, "w").waiting_for, "");
  advance_clock(std::chrono::seconds(1));
  const OperationStatus status = table.status_of(Group::kWholeJob, "w");
  EXPECT_FALSE(status.submitted);
  EXPECT_EQ(status.waiting_for, "other");
}

}  // namespace
}  // namespace bps::test

// The CPU budget, on a model of an I/O thread that sends and receives over one link.
#include "ps_core/schedule/cpu_budget.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace bps {
namespace {

constexpr double kCoderSpeed = 4e9;
constexpr double kVanSpeed = 6e9;  // Link bytes that the van moves in a second of CPU time.
constexpr double kChunk = 32768;

struct Model {
  double gbit;          // The link's rate each way.
  double share;         // What the code leaves of a chunk.
  double slowdown = 1;  // The thread needs so many seconds for each second on a core.
  double pause = 0;     // After every 20 chunks, the thread has nothing to do for so long.

  CpuBudget budget{kCoderSpeed};
  ThreadUse use = {};
  double time = 1;

  // Returns the share of the chunks that are coded.
  double run() {
    constexpr int kChunks = 200'000;
    int coded = 0;
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk % 20 == 0) budget.skip_to(time += pause);
      const bool codes = budget.has_time();
      coded += codes ? 1 : 0;
      const double link_bytes = codes ? share * kChunk : kChunk;
      const double running = link_bytes / kVanSpeed + (codes ? kChunk / kCoderSpeed : 0);
      use.running_ns += static_cast<uint64_t>(running * 1e9);
      use.queued_ns += static_cast<uint64_t>(running * (slowdown - 1) * 1e9);
      time += std::max(link_bytes / (2 * gbit * 1.25e8), running * slowdown);
      budget.count(static_cast<size_t>(kChunk), time);
      if (budget.is_due()) budget.review(use);
    }
    return static_cast<double>(coded) / kChunks;
  }
};

TEST(CpuBudget, CodesWhileTheLinkIsTheLimit) {
  EXPECT_EQ((Model{1, 0.87}.run()), 1);
  EXPECT_EQ((Model{5, 0.87}.run()), 1);
}

TEST(CpuBudget, StopsCodingWhileTheCoreIsTheLimit) {
  EXPECT_LT((Model{100, 0.87}.run()), 0.03);
  EXPECT_LT((Model{100, 0.45}.run()), 0.03);
  EXPECT_LT((Model{15, 0.87}.run()), 0.03);
  EXPECT_LT((Model{100, 0.45, 4}.run()), 0.03);
  EXPECT_LT((Model{100, 0.05}.run()), 0.03);
}

TEST(CpuBudget, KeepsCodingIfThatFillsTheCoreButIsStillFaster) {
  EXPECT_GT((Model{7, 0.45}.run()), 0.95);
}

TEST(CpuBudget, WaitingForACoreCountsAsWork) { EXPECT_LT((Model{5, 0.87, 3}.run()), 0.03); }

TEST(CpuBudget, ASlowLinkIsCodedEvenWhileOthersTakeTheCores) {
  EXPECT_EQ((Model{0.5, 0.45, 20}.run()), 1);
  EXPECT_GT((Model{1, 0.45, 20}.run()), 0.93);
}

TEST(CpuBudget, APauseBetweenSumsIsNoIdleTime) {
  EXPECT_LT((Model{100, 0.87, 1, 0.005}.run()), 0.03);
}

TEST(CpuBudget, ForgetsASlowRateThatItHasOnceMeasured) {
  Model model{2, 0.87, 5};
  model.run();
  model.slowdown = 1;
  EXPECT_GT(model.run(), 0.99);
  model.gbit = 100;
  EXPECT_LT(model.run(), 0.05);
}

TEST(CpuBudget, FollowsAChangeOfTheLink) {
  Model model{100, 0.87};
  model.run();
  model.gbit = 2;
  EXPECT_GT(model.run(), 0.99);
  model.gbit = 100;
  EXPECT_LT(model.run(), 0.05);
}

}  // namespace
}  // namespace bps

// The balancer in a closed loop with a model of the links. A step sums 32 MiB, and the workers'
// links carry 500 Mbit/s.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "tests/support/native/link_model.h"

namespace bps::test {
namespace {

using Queueing = LinkModel::Queueing;

constexpr std::array kQueueings = {Queueing::kInOrder, Queueing::kFair};

std::vector<double> healthy(size_t spares) { return std::vector<double>(spares, 500); }

// Runs some steps, and returns the lowest speed that any spare had after one of them.
double lowest_speed_in(LinkModel& job, int steps) {
  double lowest = 1;
  for (int step = 0; step < steps; ++step) {
    job.step();
    for (size_t spare = 0; spare < job.spares.size(); ++spare) {
      lowest = std::min(lowest, job.speed_of(spare));
    }
  }
  return lowest;
}

// Calls `check` with jobs of healthy spares that have run long enough to know their links.
template <typename Check>
void for_healthy_jobs(Check check) {
  for (const Queueing queueing : kQueueings) {
    for (const size_t spares : {2U, 4U}) {
      SCOPED_TRACE(testing::Message() << spares << " spares, queueing " << int(queueing));
      LinkModel job(4, healthy(spares), queueing);
      job.slowest_of(3);
      check(job);
    }
  }
}

TEST(Balancer, LeavesHealthySparesTheirWholeShare) {
  LinkModel job(4, healthy(2), Queueing::kInOrder);
  EXPECT_EQ(lowest_speed_in(job, 20), 1);
  EXPECT_NEAR(job.step() / job.ideal(2), 1, 0.01);
}

TEST(Balancer, ComparisonsAndTrialsOfHealthySparesCostLittle) {
  for (const Queueing queueing : kQueueings) {
    for (const auto& [hosts, spares] : {std::pair(4U, 4U), {8U, 8U}, {4U, 8U}}) {
      LinkModel job(hosts, healthy(spares), queueing);
      EXPECT_LT(job.slowest_of(3), 1.17 * job.ideal(hosts)) << hosts << " " << spares;
      EXPECT_EQ(lowest_speed_in(job, 3), 1) << hosts << " " << spares;
    }
  }
}

TEST(Balancer, PausesOfTheWorkersCostNoShare) {
  for_healthy_jobs([](LinkModel& job) {
    job.worker_pauses = {0.02, 0.05};
    EXPECT_EQ(lowest_speed_in(job, 3), 1);
    job.worker_pauses = {0.2, 0.7};
    EXPECT_EQ(lowest_speed_in(job, 3), 1);
  });
}

TEST(Balancer, PausesOfTheNetworkCostNoShare) {
  for_healthy_jobs([](LinkModel& job) {
    job.network_pauses = {0.3, 1};
    EXPECT_EQ(lowest_speed_in(job, 5), 1);
  });
}

// Where the spares sum everything, their speeds fall by a tenth for one comparison.
TEST(Balancer, WorkersThatAreShortOfCpuCostNoShare) {
  for_healthy_jobs([](LinkModel& job) {
    job.processor_mbit = 250;
    EXPECT_GT(lowest_speed_in(job, 1), job.spares.size() < 4 ? 0.99 : 0.89);
    EXPECT_EQ(lowest_speed_in(job, 2), 1);
    job.processor_mbit = 1000;
    EXPECT_EQ(lowest_speed_in(job, 2), 1);
  });
}

// With fair queues a spare is late whenever a worker's link is full. A trial that began in a dip
// would take the link's recovery for its own gain.
TEST(Balancer, DipsInTheWorkersRatesCostNoShare) {
  LinkModel job(8, healthy(6), Queueing::kFair);
  job.slowest_of(3);
  for (int dip = 0; dip < 5; ++dip) {
    for (const double mbit : {400, 500}) {
      job.host_mbit = mbit;
      EXPECT_EQ(lowest_speed_in(job, 1), 1) << dip << " " << mbit;
    }
  }
}

TEST(Balancer, FindsASpareThatBecomesALittleSlowerWithinATerm) {
  for (const int steps_before : {3, 12, 40}) {
    LinkModel job(4, healthy(2), Queueing::kInOrder);
    job.slowest_of(steps_before);
    job.spares[0].mbit = 400;
    job.slowest_of(16);
    EXPECT_NEAR(job.speed_of(0), 0.76, 0.05) << steps_before;
    EXPECT_EQ(job.speed_of(1), 1) << steps_before;
  }
}

TEST(Balancer, SlowerLinksAtTheWorkersCostOneTrialAtMost) {
  for_healthy_jobs([](LinkModel& job) {
    job.host_mbit = 250;
    EXPECT_GT(lowest_speed_in(job, 2), 0.75 * 0.9);  // It may begin during a comparison.
    EXPECT_EQ(lowest_speed_in(job, 2), 1);
  });
}

TEST(Balancer, ADistantSpareIsNotASlowOne) {
  LinkModel job(4, healthy(2), Queueing::kInOrder);
  job.spares[0].distance = 0.008;
  job.slowest_of(2);
  EXPECT_EQ(lowest_speed_in(job, 5), 1);
}

struct SlowSpares {
  size_t hosts;
  std::vector<double> mbits;
  int steps_to_settle;
};

void expect_to_settle(const SlowSpares& row, Queueing queueing, size_t tensors) {
  SCOPED_TRACE(testing::PrintToString(row.mbits));
  LinkModel job(row.hosts, row.mbits, queueing, tensors);
  double links = 0;
  for (const double mbit : row.mbits) links += mbit / job.host_mbit;
  job.slowest_of(row.steps_to_settle);
  EXPECT_LT(job.slowest_of(2), 1.06 * job.ideal(links));
  for (size_t spare = 0; spare < row.mbits.size(); ++spare) {
    EXPECT_NEAR(job.speed_of(spare) * job.host_mbit / row.mbits[spare], 0.95, 0.07) << spare;
  }
}

// The first six rows are those of the benchmark.
const std::vector<SlowSpares>& slow_spares() {
  static const std::vector<SlowSpares> rows = {{4, {50}, 3},
                                               {4, {250}, 3},
                                               {4, {500, 500, 500, 50}, 4},
                                               {4, {500, 250, 100}, 6},
                                               {4, {125, 125, 125, 125}, 4},
                                               {2, {400}, 2},
                                               {2, {465}, 2},
                                               {4, std::vector<double>(8, 100), 4}};
  return rows;
}

TEST(Balancer, FindsWhatSlowSparesCanCarryInAFewSteps) {
  for (const SlowSpares& row : slow_spares()) expect_to_settle(row, Queueing::kInOrder, 1);
}

TEST(Balancer, DoesSoWithFairQueuesAndSeveralBalancers) {
  for (const SlowSpares& row : slow_spares()) expect_to_settle(row, Queueing::kFair, 3);
}

TEST(Balancer, IsNotMisledByTensorsThatShrinkUnequally) {
  for (const Queueing queueing : kQueueings) {
    LinkModel job(4, {500, 100}, queueing, 2);
    job.sizes_on_link = {0.87, 0.35};
    job.slowest_of(6);
    EXPECT_EQ(job.speed_of(0), 1);
    EXPECT_NEAR(job.speed_of(1), 0.19, 0.02);
  }
}

TEST(Balancer, FindsASpareThatIsHardlyThere) {
  LinkModel job(4, {500, 5}, Queueing::kInOrder);
  job.slowest_of(2);
  EXPECT_LT(job.slowest_of(2), 1.01 * job.ideal(1));
}

TEST(Balancer, FindsASlowSpareBetweenPausesOfTheWorkers) {
  LinkModel job(4, {100, 500}, Queueing::kInOrder);
  job.worker_pauses = {0.05, 0.4};
  job.slowest_of(4);
  EXPECT_NEAR(job.speed_of(0), 0.19, 0.02);
  EXPECT_EQ(job.speed_of(1), 1);
}

TEST(Balancer, FindsASpareThatKeepsStandingStill) {
  LinkModel job(4, healthy(2), Queueing::kInOrder);
  job.spares[0].pauses = {0.05, 0.1};
  EXPECT_GT(job.slowest_of(2), 1.5 * job.ideal(0));
  EXPECT_LT(job.slowest_of(6), 1.05 * job.ideal(0));
  EXPECT_EQ(job.speed_of(1), 1);
}

TEST(Balancer, NoticesWhenAllSparesBecomeSlowTogether) {
  LinkModel job(4, healthy(4), Queueing::kInOrder);
  job.slowest_of(3);
  for (ModelSpare& spare : job.spares) spare.mbit = 125;
  job.slowest_of(4);
  EXPECT_LT(job.step(), 1.02 * job.ideal(1));
}

TEST(Balancer, TriesASlowSpareAgainAtLittleCost) {
  for (const std::vector<double>& mbits : {std::vector<double>{50}, {500, 500, 500, 50}}) {
    LinkModel job(4, mbits, Queueing::kInOrder);
    job.slowest_of(3);
    const double settled = job.step();
    const double slowest = job.slowest_of(20);
    EXPECT_GT(slowest, 1.02 * settled) << "the spare was not tried again";
    EXPECT_LT(slowest, 1.12 * settled);
    EXPECT_NEAR(job.speed_of(mbits.size() - 1), 0.095, 0.01);
  }
}

TEST(Balancer, GivesASpareThatRecoversItsShareBack) {
  for (const Queueing queueing : kQueueings) {
    LinkModel job(4, {500, 250}, queueing);
    job.slowest_of(4);
    EXPECT_LT(job.speed_of(1), 0.5);
    job.spares[1].mbit = 500;
    job.slowest_of(26);
    EXPECT_EQ(job.speed_of(1), 1);
  }
}

TEST(Balancer, LeavesOutALostServerAndJudgesItsReplacementAnew) {
  LinkModel job(4, {500, 100, 250}, Queueing::kInOrder);
  job.step();
  ASSERT_LT(job.speed_of(1), 1) << "no trial is under way";
  job.set_present(1, false);
  job.slowest_of(4);
  EXPECT_EQ(job.speed_of(1), 0);
  EXPECT_LT(job.step(), 1.02 * job.ideal(1.5));

  job.spares[1].mbit = 500;
  job.set_present(1, true);
  EXPECT_EQ(job.speed_of(1), 1);
  EXPECT_LT(job.slowest_of(2), 1.02 * job.ideal(2.5));

  job.set_present(2, false);
  job.set_present(2, true);
  EXPECT_EQ(job.speed_of(2), 1);
  job.slowest_of(3);
  EXPECT_NEAR(job.speed_of(2), 0.475, 0.02);
}

}  // namespace
}  // namespace bps::test

// The protocol of docs/internals/succession.md, in a simulated job. Its Chronicle checks the rules
// that hold under any fault, and each test says what else its faults must leave intact.
//
// SEEDS=FIRST-LAST replaces the range of the seeded tests.
#include <gtest/gtest.h>

#include "tests/support/simulation/job.h"
#include "transports/log.h"

namespace bps::test {
namespace {

constexpr std::array kOfRegrouping{Control::kRegrouping, Control::kRosterEnd, Control::kStart};

class Succession : public testing::Test {
 protected:
  Succession() { set_log_level(Level::kSilent); }
  ~Succession() override {
    conclude();
    set_log_level(Level::kWarning);
  }

  void start(const Shape& shape, uint32_t seed = 0) {
    conclude();
    job.reset();
    job = std::make_unique<SimulatedJob>(shape, seed);
  }

  template <typename Scenario>
  void for_each_seed(uint32_t count, Scenario scenario) {
    uint32_t first = 0, last = count - 1;
    if (const char* range = std::getenv("SEEDS")) {  // NOLINT(concurrency-mt-unsafe)
      char dash = 0;
      std::istringstream(range) >> first >> dash >> last;
    }
    for (uint32_t seed = first; seed <= last; ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      scenario(seed);
      conclude();
    }
  }

  static Shape some_shape(uint32_t seed) {
    const std::array<std::string, 6> ranks{"ab", "abc", "aabb", "abcd", "aabc", "abcde"};
    const std::array<std::string, 3> servers{"", "x", "xa"};
    return {'s', ranks[seed % 6], servers[seed / 6 % 3], 0, seed / 18 % 2 != 0};
  }

  uint32_t below(size_t limit) { return job->hosts().below(limit); }
  double up_to(double seconds) { return job->hosts().up_to(seconds); }
  char some_host() { return "abcdex"[below(6)]; }
  MemberRole& some_member() { return job->members()[below(job->members().size())]; }
  MemberRole& member(size_t index) { return job->members().at(index); }
  size_t generations() { return job->chronicle().started().size(); }

  // Something that no rank should fail of, and that gives the scheduler something to tell.
  void stir(bool may_regroup, bool is_elastic) {
    const uint32_t choice = below(may_regroup ? 4 : 2);
    if (choice == 0) {
      job->add_server(some_host());
    } else if (choice == 1) {
      for (MemberRole& one : job->members()) {
        if (one.is_server() && !one.has_ended && below(3) != 0) return job->kill(one);
      }
    } else if (choice == 2 && is_elastic) {
      job->add_rank(some_host());
    } else {
      job->suspend();
    }
  }

  // Calls `fault` with the scheduler in the middle of some broadcast, or else after a while. With
  // `may_regroup`, that may be a broadcast of a regrouping.
  void strike(const std::function<void(SimulatedProcess&)>& fault, bool may_regroup = true) {
    Hosts& hosts = job->hosts();
    if (may_regroup && below(2) != 0) {
      hosts.interrupt(kOfRegrouping[below(kOfRegrouping.size())], fault);
      job->suspend();
    } else {
      hosts.interrupt(below(2) != 0 ? Control::kServerChange : Control::kHolderNews, fault);
      stir(false, false);
    }
    const double deadline = now() + up_to(2.5);
    while (hosts.is_interruption_pending() && now() < deadline) job->run_for(kStepSeconds);
    if (!hosts.is_interruption_pending()) return;
    hosts.interrupt({}, nullptr);
    fault(job->acting_scheduler());
  }

  void expect_to_finish(const std::vector<MemberRole*>& members) {
    job->finish();
    for (const MemberRole* one : members) {
      EXPECT_TRUE(one->has_ended_well) << one->name << ": " << one->failure;
    }
  }

  // A role that has not started when the scheduler is lost may never find its job.
  void expect_that_nobody_fails(double of_those_started_before = HUGE_VAL) {
    job->finish();
    for (const MemberRole& one : job->members()) {
      if (one.first_start() >= of_those_started_before) continue;
      EXPECT_EQ(one.failure, "") << one.name;
    }
  }

  static void expect_failure(const Role& role, const std::string& part) {
    EXPECT_NE(role.failure.find(part), std::string::npos) << role.name << ": " << role.failure;
  }

  std::unique_ptr<SimulatedJob> job;

 private:
  void conclude() {
    if (!job) return;
    EXPECT_EQ(job->chronicle().violations(), "");
    const int failures =
        testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
    if (std::exchange(failures_, failures) != failures)
      std::cout << job->chronicle().text() << '\n';
    job.reset();
  }

  int failures_ = 0;
};

TEST_F(Succession, ARankTakesOverFromAKilledSchedulerAtOnce) {
  start({'s', "aabb", "x"});
  job->kill(job->scheduler());
  job->run_for(1);
  EXPECT_EQ(&job->acting_scheduler(), &member(2));  // Rank 0's host comes last.
  job->kill(member(4));
  const MemberRole& replacement = job->add_server('y');
  job->run_for(2);
  EXPECT_TRUE(replacement.is_running());
  expect_that_nobody_fails();
  EXPECT_EQ(generations(), 1U);
}

// Only the first 16 successors have the whole roster. Here they are lost one after the other.
TEST_F(Succession, RanksThatHadOnlyABriefingComeToSucceed) {
  start({'s', "aaaaabbbbbcccccdddddeeeee", "x", 1});
  for (int losses = 0; losses < 20; ++losses) {
    job->kill(job->acting_scheduler());
    job->settle();
  }
  EXPECT_EQ(job->running_ranks().size(), 6U);
  EXPECT_EQ(generations(), 20U);
}

TEST_F(Succession, AWokenSchedulerStandsDown) {
  start({'s', "ab", "x"});
  job->freeze(job->scheduler());
  job->settle();
  job->wake_all();
  job->settle();
  expect_failure(job->scheduler(), "stands down");
  expect_that_nobody_fails();
  EXPECT_EQ(generations(), 1U);
}

TEST_F(Succession, APauseOfTheWholeJobChangesNothing) {
  start({'s', "ab", "x"});
  job->freeze(job->scheduler());
  for (MemberRole& one : job->members()) job->freeze(one);
  job->settle();
  job->wake_all();
  job->settle();
  expect_that_nobody_fails();
  EXPECT_TRUE(job->scheduler().has_ended_well);
}

TEST_F(Succession, AnOutageShorterThanTheTimeoutChangesNothing) {
  start({'s', "ab", "x"});
  job->cut_off("s");
  job->run_for(kTimeouts.peer);
  job->mend();
  job->settle();
  expect_that_nobody_fails();
  EXPECT_TRUE(job->scheduler().has_ended_well);
}

TEST_F(Succession, OfTwoEqualHalvesTheOneWithTheSchedulerGoesOn) {
  start({'a', "aabb", "", 1});
  job->cut_off("a");
  job->settle();
  expect_to_finish({&member(0), &member(1)});
  expect_failure(member(2), "Only 2 of 4 ranks");
}

TEST_F(Succession, AMajorityGoesOnWithoutItsScheduler) {
  start({'a', "abc", "", 1});
  job->cut_off("a");
  job->settle();
  expect_to_finish({&member(1), &member(2)});
  expect_failure(member(0), "Only 1 of 3 ranks");
}

// Whichever side a rank's lines end on, it has only one vote.
TEST_F(Succession, ACutAtAnyStepOfARegroupingLetsOneSideGoOn) {
  for_each_seed(24, [this](uint32_t seed) {
    start({'a', seed % 2 == 0 ? "abb" : "aabb", "", 1}, seed);
    job->suspend();
    job->run_for(seed / 2 % 12 * 0.1);
    job->cut_off("a");
    job->settle();
    job->settle();
    EXPECT_EQ(member(0).is_running(), seed % 2 != 0);
    EXPECT_EQ(job->members().back().is_running(), seed % 2 == 0);
  });
}

TEST_F(Succession, ARankThatWakesUpAfterItsJobHasEndedDoesNotGoOnAlone) {
  start({'s', "abc", "", 1});
  job->cut_off("c");
  job->freeze(member(2));
  job->settle();
  expect_to_finish({&member(0), &member(1)});
  job->mend();
  job->wake_all();
  job->finish();
  expect_failure(member(2), "Only 1 of 3 ranks");
}

TEST_F(Succession, AnElasticJobOutlivesOneSuccessorAfterAnother) {
  start({'s', "abcd", "x", 1, true});
  for (int failover = 0; failover < 4; ++failover) {
    job->kill(job->acting_scheduler());
    job->run_for(3);
  }
  ASSERT_EQ(job->running_ranks().size(), 1U);
  expect_to_finish({job->running_ranks()[0], &member(4)});
}

TEST_F(Succession, AnOrdinaryJobFailsWithItsSuccessorsRank) {
  start({'s', "abc"});
  job->kill(job->scheduler());
  job->run_for(1);
  job->kill(member(1));
  job->run_for(2);
  for (const size_t rank : {0U, 2U}) expect_failure(member(rank), "(rank1@b) is gone");
}

TEST_F(Succession, TheLossOfTheSchedulerAloneFailsNobody) {
  for_each_seed(144, [this](uint32_t seed) {
    Shape shape = some_shape(seed);
    shape.min_ranks = seed / 36 % 2;
    start(shape, seed);
    const bool may_regroup = below(2) != 0;
    for (uint32_t left = below(4); left != 0; --left) {
      job->run_for(up_to(1));
      stir(may_regroup, shape.min_ranks != 0);
    }
    const uint32_t how = below(3);
    strike(
        [&](SimulatedProcess& scheduler) {
          if (how == 0) job->kill(scheduler);
          if (how == 1) job->freeze(scheduler);
          if (how == 2) job->cut_off("s");
        },
        may_regroup);
    const double struck_at = now();
    if (how != 2 && below(2) != 0) {
      job->run_for(up_to(how == 0 ? 0.3 : kTimeouts.silence()));
      job->cut_off({some_host()});
      job->run_for(up_to(kTimeouts.peer));
      job->mend();
    }
    if (below(2) != 0) {
      job->run_for(up_to(2 * kTimeouts.silence()));
      stir(may_regroup, shape.min_ranks != 0);
    }
    job->settle();
    if (below(2) != 0) job->mend();
    job->wake_all();
    job->run_for(up_to(2));
    expect_that_nobody_fails(struck_at);
    if (how == 1) expect_failure(job->scheduler(), "stands down");
    EXPECT_TRUE(may_regroup || generations() == 1);
  });
}

TEST_F(Succession, AnElasticJobOutlivesDeathsAndTheSilenceOfAMinority) {
  for_each_seed(72, [this](uint32_t seed) {
    Shape shape = some_shape(seed);
    shape.min_ranks = 1;
    start(shape, seed);
    for (uint32_t round = 1 + below(3); round != 0; --round) {
      std::vector<MemberRole*> spared = job->running_ranks();
      const size_t ranks = spared.size();
      const bool is_silent = below(2) != 0;
      const auto befall = [&](SimulatedProcess& victim) {
        if (const auto at = std::find(spared.begin(), spared.end(), &victim); at != spared.end()) {
          if (spared.size() - 1 <= (is_silent ? ranks / 2 : 0)) return;
          spared.erase(at);
        }
        is_silent ? job->freeze(victim) : job->kill(victim);
      };
      for (uint32_t left = 1 + below(3); left != 0; --left) {
        below(2) != 0 ? strike(befall) : befall(some_member());
      }
      job->settle();
      if (is_silent) job->settle();
      job->wake_all();
      stir(true, true);
      job->settle();
      for (const MemberRole* rank : spared) {
        ASSERT_TRUE(rank->is_running()) << rank->name << ": " << rank->failure;
      }
    }
    expect_to_finish(job->running_ranks());
  });
}

TEST_F(Succession, NoFaultsMakeTwoPartsGoOnOrLeaveARoleWaiting) {
  for_each_seed(150, [this](uint32_t seed) {
    Shape shape = some_shape(seed);
    shape.scheduler = "sab"[seed / 5 % 3];
    shape.min_ranks = seed % 7 == 0 ? 0 : 1;
    start(shape, seed);
    const auto befall = [this](SimulatedProcess& victim) {
      const uint32_t how = below(5);
      if (how == 0) job->kill(victim);
      if (how == 1) job->freeze(victim);
      if (how == 2) job->cut_off({victim.host});
      if (how == 3) job->cut_off({victim.host, some_host()});
      if (const char other = some_host(); how == 4 && other != victim.host) {
        job->cut({victim.host}, {other});
      }
    };
    for (uint32_t left = 2 + below(10); left != 0; --left) {
      const uint32_t choice = below(7);
      if (choice < 2) stir(true, shape.min_ranks != 0);
      if (choice == 2) befall(some_member());
      if (choice == 3) job->mend();
      if (choice == 4) job->wake_all();
      if (choice > 4) strike(befall);
      job->run_for(up_to(below(2) != 0 ? 0.3 : 2 * kTimeouts.silence()));
    }
    if (below(3) == 0) job->finish();
    if (below(2) == 0) job->mend();
    job->wake_all();
    job->run_for(up_to(2 * kTimeouts.silence()));
    job->finish();
  });
}

}  // namespace
}  // namespace bps::test

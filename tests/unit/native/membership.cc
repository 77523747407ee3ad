// The scheduler's logic, with scripted members on the in-process network and the test's clock.
#include "ps_core/control/scheduler/membership.h"

#include <gtest/gtest.h>

#include <deque>

#include "ps_core/control/briefing.h"
#include "ps_core/thread.h"
#include "tests/support/native/clock.h"
#include "tests/support/native/network.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr double kPeerTimeout = 10;
constexpr double kSilence = kPeerTimeout + kHealingSeconds;
constexpr double kStartTimeout = 40;

// Stands in for a Node. It answers as a healthy one would, and keeps what the scheduler tells it.
class ScriptedMember final : Receiver {
 public:
  ScriptedMember(test::Network& network, const std::string& scheduler, Registration own,
                 uint32_t version)
      : registration(std::move(own)), link_(network.add_link(*this)) {
    link_.other = &network.accept(scheduler);
    link_.other->other = &link_;
    send(Control::kRegister, version, registration, Standing());
  }

  template <typename... T>
  void send(Control type, const T&... fields) {
    if (!is_frozen) Channel::send_payload(link_, type, Writer(fields...).finish(pool_));
  }
  // The process ends, and its kernel closes the link.
  void exit() {
    link_.close();
    link_.other->break_off();
  }
  void report_broken_link_to(const ScriptedMember& peer) {
    send(Control::kBrokenLink,
         BrokenLink{peer.roster_index, peer.self().server_version, true, "", "reset"});
  }

  void answer_hold(bool is_leaving = false) {
    send(Control::kHolding, asked_to_hold.value_or(0), is_leaving, registration.member.addresses);
  }

  const Member& self() const { return roster.at(roster_index); }
  bool is_running() const { return has_started && !failure && !is_released && !regrouping_cause; }
  std::string failure_text() const { return failure ? failure->what() : ""; }

  Registration registration;
  bool is_frozen = false;
  bool has_links = true;  // Without them, it does not answer the roster with kReady.
  bool answers_hold = true;

  OperationStatus operation;  // Its answer to a kQuery.

  std::vector<Member> roster;
  uint32_t roster_index = 0;
  uint32_t generation = 0;
  bool has_started = false;
  bool is_released = false;
  bool knows_of_finished_rank = false;
  bool knows_of_newcomers = false;
  std::optional<Failure> failure;
  std::optional<std::string> regrouping_cause;
  std::vector<ServerChange::Kind> server_changes;
  std::string warnings;
  std::optional<uint64_t> asked_to_hold;  // The generation's id.
  // Each holder's host, followed by +, ~ or - if it serves, is leaving or is lost. A full stop ends
  // the first list.
  std::string holder_news;

 private:
  void on_message(Link& /*link*/, const Label& label, Buffer payload) override {
    if (briefing_.add(type_of(label), payload)) return;
    Reader reader(std::move(payload));
    switch (type_of(label)) {
      case Control::kRosterEnd: {
        const Briefing briefing = briefing_.finish(reader, registration.job.shared_memory);
        roster = briefing.roster.members;
        generation = briefing.roster.generation;
        roster_index = briefing.own_index;
        if (has_links) send(Control::kReady);
        return;
      }
      case Control::kProbe:
        return send(Control::kProbe, reader.get<uint64_t>());
      case Control::kQuery:
        return send(Control::kReply, operation);
      case Control::kServerChange:
        return server_changes.push_back(reader.get<ServerChange>().kind);
      case Control::kAbort:
        failure = read_failure(reader);
        return;
      case Control::kRegrouping:
        regrouping_cause = reader.get<std::string>();
        return;
      case Control::kWarning:
        warnings += reader.get<std::string>() + "\n";
        return;
      case Control::kHold:
        asked_to_hold = reader.get<uint64_t>();
        if (answers_hold) answer_hold();
        return;
      case Control::kHolderNews:
        holder_news += reader.left() == 0 ? "." : text_of(reader.get<HolderNews>());
        return;
      default:
        return on_signal(type_of(label));
    }
  }

  static std::string text_of(const HolderNews& news) { return news.host + "+~-"[news.state]; }

  void on_signal(Control type) {
    has_started |= type == Control::kStart;
    is_released |= type == Control::kRelease;
    knows_of_finished_rank |= type == Control::kPeerFinished;
    knows_of_newcomers |= type == Control::kNewcomers;
  }

  void on_closed(Link& /*link*/, const std::string& /*reason*/) override {}

  Pool pool_;
  BriefingReader briefing_;
  test::MockLink& link_;
};

testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

class Scheduling : public testing::Test {
 protected:
  Scheduling() {
    test::reset_clock();
    set_log_level(Level::kSilent);  // A line would start the log's thread.
  }
  ~Scheduling() override { set_log_level(Level::kWarning); }

  void start_scheduler(uint32_t workers, uint32_t servers = 0, uint32_t min_ranks = 0) {
    config_.workers = workers;
    config_.servers = servers;
    config_.min_ranks = min_ranks;
    scheduler_ = std::make_unique<Membership>(channel_, config_, "here",
                                              Timeouts{kPeerTimeout, kStartTimeout});
    address_ = channel_.van->listen("");
  }

  Registration rank_on(const std::string& host, uint32_t local_rank = 0, uint32_t local_size = 1) {
    Member member;
    member.local_rank = local_rank;
    member.local_size = local_size;
    member.launch = member.machine = member.location = host;
    member.process = std::to_string(++processes_);
    member.addresses.resize(1);
    return {config_, member, kPeerTimeout, "", false};
  }

  Registration server_on(const std::string& host, size_t threads = 1) {
    Registration registration = rank_on(host);
    registration.member.is_server = true;
    registration.member.addresses.resize(threads);
    return registration;
  }

  ScriptedMember& add(Registration registration, uint32_t version = kProtocolVersion) {
    return members_.emplace_back(network_, address_, std::move(registration), version);
  }

  // Lets time pass in short steps, since the scheduler takes a long one for a pause of its own.
  void run_for(double seconds) {
    for (int step = 0; step < 4 * seconds; ++step) {
      for (ScriptedMember& member : members_) member.send(Control::kHeartbeat, now(), 0.0);
      deliver();
      test::advance_clock(std::chrono::milliseconds(250));
      scheduler_->do_due_work();
      deliver();
    }
  }
  void settle() { run_for(1); }

  void expect_all_failed(Cause cause, const std::string& part) {
    EXPECT_TRUE(scheduler_->failure().has_value());
    for (const ScriptedMember& member : members_) {
      EXPECT_TRUE(mentions(member.failure_text(), part));
      EXPECT_TRUE(member.failure && member.failure->cause() == cause);
    }
  }

  Membership& scheduler() { return *scheduler_; }

 private:
  void deliver() {
    while (!network_.letters.empty()) {
      const test::Letter letter = std::move(network_.letters.front());
      network_.letters.pop_front();
      letter.to->receive(letter.label, letter.payload);
    }
  }

  test::Network network_;
  Channel channel_{{"tcp", "here", {}}, kPeerTimeout};
  JobConfig config_;
  std::unique_ptr<Membership> scheduler_;
  std::string address_;
  std::deque<ScriptedMember> members_;
  int processes_ = 0;
};

TEST_F(Scheduling, NumbersRanksByWorkerIdThenHostNameWhateverTheOrderOfArrival) {
  start_scheduler(3, 1);
  Registration with_id = rank_on("host11");
  with_id.member.worker_id = 0;
  const auto& server = add(server_on("spare"));
  const auto& last = add(rank_on("host10"));
  const auto& third = add(rank_on("host9", 1, 2));
  const auto& first = add(with_id);
  settle();
  EXPECT_TRUE(first.roster.empty());
  const auto& second = add(rank_on("host9", 0, 2));
  settle();

  int32_t rank = 0;
  for (const ScriptedMember* member : {&first, &second, &third, &last}) {
    ASSERT_TRUE(member->is_running());
    EXPECT_EQ(member->self().process, member->registration.member.process);
    EXPECT_EQ(member->self().rank, rank++);
    EXPECT_EQ(member->roster.size(), 5U);
  }
  EXPECT_EQ(third.self().worker_id, 1);
  EXPECT_EQ(server.roster_index, 4U);
  EXPECT_EQ(server.self().rank, 0);
}

TEST_F(Scheduling, StartsOnlyWhenEveryMemberIsReady) {
  start_scheduler(2);
  const auto& quick = add(rank_on("a"));
  auto& slow = add(rank_on("b"));
  slow.has_links = false;
  settle();
  EXPECT_EQ(quick.roster.size(), 2U);
  EXPECT_FALSE(quick.has_started);
  slow.send(Control::kReady);
  settle();
  EXPECT_TRUE(quick.is_running() && slow.is_running());
}

struct BadRegistration {
  const char* name;
  void (*spoil)(Registration&);
  const char* message;
};

class SchedulingRefusal : public Scheduling, public testing::WithParamInterface<BadRegistration> {};

TEST_P(SchedulingRefusal, NamesTheVariableToEveryRole) {
  start_scheduler(2);
  Registration good = rank_on("a"), bad = rank_on("b");
  good.member.worker_id = 0;
  GetParam().spoil(bad);
  add(good);
  add(bad);
  settle();
  expect_all_failed(Cause::kConfig, GetParam().message);
}

INSTANTIATE_TEST_SUITE_P(
    Settings, SchedulingRefusal,
    testing::Values(BadRegistration{"Workers", [](Registration& r) { r.job.workers = 3; },
                                    "DMLC_NUM_WORKER is 3 for local rank 0 of a worker (b) but 2"},
                    BadRegistration{"Servers", [](Registration& r) { r.job.servers = 1; },
                                    "DMLC_NUM_SERVER is 1"},
                    BadRegistration{"Van", [](Registration& r) { r.job.van = "verbs"; },
                                    "DMLC_ENABLE_RDMA is 1 (verbs)"},
                    BadRegistration{"SharedMemory",
                                    [](Registration& r) { r.job.shared_memory = false; },
                                    "BYTEPS_ENABLE_IPC is 0"},
                    BadRegistration{"MinRanks", [](Registration& r) { r.job.min_ranks = 1; },
                                    "BYTEPS_MIN_RANKS is 1"},
                    BadRegistration{"WorkerId", [](Registration& r) { r.member.worker_id = 0; },
                                    "Two workers (a; b) have DMLC_WORKER_ID=0"},
                    BadRegistration{"GlobalRank", [](Registration& r) { r.member.rank = 2; },
                                    "BYTEPS_GLOBAL_RANK is 2 on b"},
                    BadRegistration{"OwnProblem", [](Registration& r) { r.problem = "No device."; },
                                    "(b) cannot start: No device."}),
    [](const auto& each) { return std::string(each.param.name); });

TEST_F(Scheduling, RefusesAnotherProtocolVersion) {
  start_scheduler(2);
  add(rank_on("a"));
  add(rank_on("b"), kProtocolVersion + 1);
  settle();
  expect_all_failed(Cause::kConfig, "another version of byteps_like");
}

TEST_F(Scheduling, RefusesASurplusWorkerWithoutHarmToTheRunningJob) {
  start_scheduler(1);
  const auto& rank = add(rank_on("a"));
  settle();
  const auto& surplus = add(rank_on("b"));
  settle();
  EXPECT_TRUE(mentions(surplus.failure_text(), "already has all of its roles"));
  EXPECT_TRUE(rank.is_running());
}

TEST_F(Scheduling, TheStartTimeoutNamesWhoIsMissing) {
  start_scheduler(2, 1);
  Registration half_of_a_worker = rank_on("b", 0, 2);
  half_of_a_worker.member.worker_id = 1;
  const auto& rank = add(half_of_a_worker);
  run_for(kStartTimeout - 1);
  EXPECT_FALSE(rank.failure);
  run_for(2);
  expect_all_failed(Cause::kPeerLost,
                    "(BYTEPS_START_TIMEOUT). Missing: local rank 1 of worker 1 (b), 1 of 2 workers "
                    "(DMLC_WORKER_ID 0), 1 of 1 servers (DMLC_NUM_SERVER). Here: worker 1 (b).");
}

TEST_F(Scheduling, ASilentRankFailsTheJobAfterItsTimeout) {
  start_scheduler(2, 1);
  const auto& healthy = add(rank_on("a"));
  auto& silent = add(rank_on("b"));
  add(server_on("spare"));
  run_for(3 * kPeerTimeout);
  silent.is_frozen = true;
  run_for(kSilence - 1);
  EXPECT_TRUE(healthy.is_running());
  run_for(2);
  expect_all_failed(Cause::kPeerLost, "worker rank 1 (b) stopped answering");
}

TEST_F(Scheduling, EveryRoleHearsTheFirstFailure) {
  start_scheduler(2);
  auto& first = add(rank_on("a"));
  auto& second = add(rank_on("b"));
  settle();
  second.send(Control::kAbort, Cause::kSystem, std::string("the cause"));
  first.send(Control::kAbort, Cause::kPeerLost, std::string("a consequence"));
  settle();
  expect_all_failed(Cause::kSystem, "the cause");
}

TEST_F(Scheduling, ALostServerIsOutlivedAndReplaced) {
  using Changes = std::vector<ServerChange::Kind>;
  start_scheduler(1, 1);
  const auto& rank = add(rank_on("a"));
  auto& server = add(server_on("spare", 2));
  settle();
  server.exit();
  settle();
  EXPECT_EQ(rank.server_changes, Changes{ServerChange::kLost});
  EXPECT_TRUE(mentions(rank.warnings, "server 0 (spare) is gone"));

  const auto& too_small = add(server_on("small", 1));
  settle();
  EXPECT_TRUE(mentions(too_small.failure_text(), "BYTEPS_SERVER_ENGINE_THREAD=2"));

  const auto& replacement = add(server_on("large", 3));
  settle();
  ASSERT_TRUE(replacement.is_running());
  EXPECT_EQ(replacement.roster_index, server.roster_index);
  EXPECT_EQ(replacement.self().server_version, 1);
  EXPECT_EQ(replacement.self().addresses.size(), 2U);
  EXPECT_EQ(rank.server_changes,
            (Changes{ServerChange::kLost, ServerChange::kReplaced, ServerChange::kLinked}));
  EXPECT_TRUE(rank.is_running());
}

TEST_F(Scheduling, ASurplusServerStandsByUntilOneIsLost) {
  start_scheduler(1, 1);
  add(rank_on("a"));
  auto& server = add(server_on("spare"));
  settle();
  const auto& standby = add(server_on("standby"));
  settle();
  EXPECT_TRUE(mentions(standby.warnings, "stands by"));
  EXPECT_FALSE(standby.has_started);
  server.is_frozen = true;
  run_for(kSilence + 2);
  EXPECT_TRUE(mentions(server.failure_text(), "The job has dropped it."));
  EXPECT_TRUE(standby.is_running());
}

// If both ends answered the probe, the higher rank would be dropped. So the dead end is rank 0.
TEST_F(Scheduling, ABrokenLinkIsBlamedOnTheEndThatDoesNotAnswerTheProbe) {
  start_scheduler(2);
  auto& dead = add(rank_on("a"));
  auto& reporter = add(rank_on("b"));
  settle();
  dead.is_frozen = true;
  reporter.report_broken_link_to(dead);
  settle();
  EXPECT_TRUE(reporter.is_running());
  run_for(kSilence);
  expect_all_failed(Cause::kPeerLost, "worker rank 0 (a) stopped answering");
}

TEST_F(Scheduling, ABrokenLinkBetweenLiveRanksIsBlamedOnTheNetwork) {
  start_scheduler(2);
  auto& reporter = add(rank_on("a"));
  const auto& peer = add(rank_on("b"));
  settle();
  reporter.report_broken_link_to(peer);
  settle();
  expect_all_failed(Cause::kPeerLost,
                    "between worker rank 0 (a) and worker rank 1 (b) has broken, though both");
}

TEST_F(Scheduling, ABrokenLinkToARankCostsTheServerAndALateReportSparesItsReplacement) {
  start_scheduler(1, 1);
  auto& rank = add(rank_on("a"));
  auto& server = add(server_on("spare"));
  settle();
  server.report_broken_link_to(rank);
  settle();
  EXPECT_TRUE(mentions(server.failure_text(), "The job has dropped it."));
  const auto& replacement = add(server_on("other"));
  settle();
  rank.report_broken_link_to(server);
  settle();
  EXPECT_TRUE(rank.is_running() && replacement.is_running());
}

TEST_F(Scheduling, AnElasticJobRegroupsItsSurvivorsInTheirOldOrder) {
  start_scheduler(3, 0, 2);
  auto& lost = add(rank_on("a"));
  const auto& second = add(rank_on("b"));
  const auto& third = add(rank_on("c"));
  settle();
  lost.exit();
  settle();
  EXPECT_TRUE(mentions(second.regrouping_cause.value_or(""), "worker rank 0 (a) is gone"));

  const auto& third_again = add(third.registration);
  run_for(2 * kPeerTimeout);  // The second is busy, but its old link shows that it is alive.
  EXPECT_TRUE(third.is_released);
  EXPECT_FALSE(third_again.has_started);
  const auto& second_again = add(second.registration);
  settle();
  ASSERT_TRUE(second_again.is_running() && third_again.is_running());
  EXPECT_EQ(second_again.self().rank, 0);
  EXPECT_EQ(third_again.self().rank, 1);
  EXPECT_EQ(third_again.generation, 1U);
}

TEST_F(Scheduling, AnElasticJobBelowItsMinimumWaitsForANewWorker) {
  start_scheduler(2, 0, 2);
  auto& lost = add(rank_on("b"));
  const auto& survivor = add(rank_on("c"));
  settle();
  lost.exit();
  settle();
  const auto& again = add(survivor.registration);
  settle();
  EXPECT_FALSE(again.has_started);
  const auto& newcomer = add(rank_on("a"));
  settle();
  ASSERT_TRUE(again.is_running() && newcomer.is_running());
  EXPECT_EQ(again.self().rank, 0);  // It has the state, so it comes first whatever its name.
  EXPECT_FALSE(again.self().is_latecomer);
  EXPECT_TRUE(newcomer.self().is_latecomer);
}

TEST_F(Scheduling, AnElasticJobHearsOfANewWorkerOnceAllOfItsRanksAreThere) {
  start_scheduler(1, 0, 1);
  const auto& rank = add(rank_on("a"));
  settle();
  add(rank_on("b", 0, 2));
  settle();
  EXPECT_FALSE(rank.knows_of_newcomers);
  add(rank_on("b", 1, 2));
  settle();
  EXPECT_TRUE(rank.knows_of_newcomers);
}

TEST_F(Scheduling, ResumingSetsTheSizeOfTheNextGeneration) {
  start_scheduler(1);
  auto& rank = add(rank_on("a"));
  settle();
  rank.send(Control::kSuspended);
  settle();
  EXPECT_EQ(rank.regrouping_cause, "");
  Registration resuming = rank.registration, second = rank_on("b");
  resuming.resumes = true;
  resuming.job.workers = second.job.workers = 2;
  const auto& again = add(resuming);
  settle();
  EXPECT_FALSE(again.has_started);
  add(second);
  settle();
  EXPECT_TRUE(again.is_running());
  EXPECT_EQ(again.roster.size(), 2U);
}

TEST_F(Scheduling, ALateRankThatFinishesAtOnceIsBlamedOnlyAfterItsResultHadTimeToArrive) {
  start_scheduler(2);
  auto& waiting = add(rank_on("a"));
  auto& late = add(rank_on("b"));
  settle();
  waiting.operation.submitted = true;
  waiting.operation.calls = late.operation.calls = 1;
  const Stall stall{0, {}, "x", 2 * kPeerTimeout, StallKind::kFinishedRankCheck, 0, ""};
  late.send(Control::kFinished);
  waiting.send(Control::kStalled, stall);
  run_for(kPeerTimeout + 1);
  EXPECT_TRUE(waiting.is_running());
  waiting.send(Control::kStalled, stall);
  settle();
  expect_all_failed(Cause::kPeerLost, "worker rank 1 (b) has finished, but worker rank 0 (a)");
}

TEST_F(Scheduling, TheJobEndsWellWhenItsLastRankHasFinished) {
  start_scheduler(2, 1);
  auto& early = add(rank_on("a"));
  auto& late = add(rank_on("b"));
  auto& server = add(server_on("spare"));
  settle();
  early.send(Control::kFinished);
  run_for(2 * kPeerTimeout);
  EXPECT_TRUE(late.knows_of_finished_rank);
  EXPECT_TRUE(early.is_running());  // It still sums for the other rank.
  late.send(Control::kFinished);
  settle();
  EXPECT_FALSE(scheduler().can_exit());  // Its last messages may still be on their way.
  for (ScriptedMember* member : {&early, &late, &server}) {
    EXPECT_TRUE(member->is_released);
    member->exit();
  }
  EXPECT_TRUE(scheduler().can_exit());
  EXPECT_FALSE(scheduler().failure());
}

TEST_F(Scheduling, NobodyHoldsTablesUntilARankWantsOneAndThenOnlyTheServers) {
  start_scheduler(2, 2);
  auto& first = add(rank_on("a"));
  const auto& second = add(rank_on("b"));
  const auto& quick = add(server_on("x"));
  auto& slow = add(server_on("y"));
  slow.answers_hold = false;
  settle();
  EXPECT_FALSE(quick.asked_to_hold);
  first.send(Control::kHold);
  settle();
  EXPECT_FALSE(first.asked_to_hold);
  EXPECT_EQ(second.holder_news, "x+");
  slow.answer_hold();
  settle();
  EXPECT_EQ(first.holder_news, "x+y+.");
  EXPECT_EQ(second.holder_news, "x+y+.");
  EXPECT_EQ(quick.holder_news, "");
}

TEST_F(Scheduling, RanksHoldTheTablesOfAJobWithoutServers) {
  start_scheduler(2);
  auto& first = add(rank_on("a"));
  const auto& second = add(rank_on("b"));
  settle();
  first.send(Control::kHold);
  settle();
  EXPECT_TRUE(first.holder_news == "a+b+." || first.holder_news == "b+a+.") << first.holder_news;
  EXPECT_EQ(first.holder_news, second.holder_news);
}

TEST_F(Scheduling, RanksHearOfEachHolderThatComesLeavesOrIsUnreachable) {
  start_scheduler(1, 1);
  auto& rank = add(rank_on("a"));
  auto& server = add(server_on("x"));
  settle();
  rank.send(Control::kHold);
  settle();
  const auto& standby = add(server_on("y"));
  settle();
  server.answer_hold(/*is_leaving=*/true);
  settle();
  for (int report = 0; report < 2; ++report) {
    rank.send(Control::kUnreachable, standby.registration.member.process, std::string("reset"));
  }
  rank.send(Control::kUnreachable, std::string("no such process"), std::string("reset"));
  settle();
  EXPECT_EQ(rank.holder_news, "x+.y+x~y-");
  EXPECT_TRUE(mentions(standby.failure_text(), "is gone for the tables of worker rank 0"));
  EXPECT_TRUE(rank.is_running());
}

TEST_F(Scheduling, TheFirstListOfHoldersIgnoresAStaleAnswerAndDoesNotWaitForALostServer) {
  start_scheduler(1, 2);
  auto& rank = add(rank_on("a"));
  add(server_on("x"));
  auto& silent = add(server_on("y"));
  silent.answers_hold = false;
  settle();
  rank.send(Control::kHold);
  settle();
  silent.asked_to_hold = silent.asked_to_hold.value_or(0) + 1;
  silent.answer_hold();
  settle();
  EXPECT_EQ(rank.holder_news, "x+");
  silent.exit();
  settle();
  EXPECT_EQ(rank.holder_news, "x+y-.");
}

TEST_F(Scheduling, AServerThatHasComeBackAtAnotherPlaceIsNoLostHolder) {
  start_scheduler(1, 2);
  auto& rank = add(rank_on("a"));
  auto& first = add(server_on("x"));
  auto& second = add(server_on("y"));
  settle();
  first.exit();
  second.exit();
  settle();
  add(second.registration);
  settle();
  rank.send(Control::kHold);
  settle();
  EXPECT_EQ(rank.holder_news, "y+.");
}

}  // namespace
}  // namespace bps

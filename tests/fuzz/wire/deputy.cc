// Fuzzes a rank's deputy and its line to the scheduler with the messages of a succession, which may
// be garbled.
#include "ps_core/control/scheduler/deputy.h"

#include "ps_core/control/client/client.h"
#include "ps_core/thread.h"
#include "tests/fuzz/wire/parts.h"
#include "tests/support/native/clock.h"
#include "tests/support/native/network.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

constexpr int kMaxDeputySteps = 64;
constexpr uint64_t kRosterId = 5;
constexpr Timeouts kShortTimeouts{2, 10};

struct Nobody final : Receiver {
  void on_message(Link& /*link*/, const Label& /*label*/, Buffer /*payload*/) override {}
  void on_closed(Link& /*link*/, const std::string& /*reason*/) override {}
};

// Addresses are the Network's: "0" is nobody's, and "1" is the deputy's. That is rank 0's.
Roster fuzzed_roster() {
  Roster roster = roster_of("abc", "x");
  roster.job = kRosterId;
  for (Member& member : roster.members) {
    member.process = member.launch = member.machine;
    member.deputy = member.process == "a" ? "1" : "0";
    member.addresses.resize(1);
  }
  return roster;
}

News some_news(Script& script, const Member& member) {
  if (script.flag()) {
    const ServerChange change{static_cast<ServerChange::Kind>(script.below(3)), 3, member};
    return {Control::kServerChange, Writer(change).bytes()};
  }
  const HolderNews news{static_cast<HolderNews::State>(script.below(3)),
                        member.is_server,
                        member.process,
                        "",
                        "",
                        member.addresses};
  return {Control::kHolderNews, script.flag() ? Writer(news).bytes() : ""};
}

Writer succession_fields(Script& script, Control type, const JobRecord& record) {
  const Member& member = record.rosters[0]->members[script.below(4)];
  const std::string address = script.one_of({"0", "1", ""});
  switch (type) {
    case Control::kRegister:
      return Writer{
          kProtocolVersion,
          Registration{record.config, member, kShortTimeouts.peer, "", script.flag()},
          Standing{static_cast<Standing::Stage>(script.below(4)), script.one_of({"", "why"}),
                   address, script.below(2), kRosterId + script.below(2), script.below(3),
                   script.flag(), /*is_keeper=*/true, script.flag()}};
    case Control::kNews:
      return Writer{script.below(3), some_news(script, member)};
    case Control::kRollCall:
      return Writer(script.below(2), address);
    case Control::kRedirect:
      return Writer(address);
    case Control::kGathering:
      return Writer(script.below(3));
    case Control::kSuccessors:
      return Writer(std::vector<std::string>(script.below(3), address));
    case Control::kStandbys:
      return Writer(std::vector<Standby>(script.below(2), {"y", address}));
    case Control::kHeartbeat:
      return Writer(now(), now(), 0.0);
    default:
      return Writer();
  }
}

}  // namespace

void play_deputy(Script& script) {
  reset_clock();
  Network network;
  Nobody nobody;
  network.listeners.push_back(&nobody);
  const ControlAddress first{"tcp", "0", {}};
  Deputy deputy({first, "", "", "a", kShortTimeouts});
  JobRecord record;
  record.config = {3, 1, "tcp", true, script.below(2)};
  record.rosters = {std::make_shared<Roster>(fuzzed_roster())};
  record.latest_roster = kRosterId;
  record.keepers = {"0", "1"};
  record.successors = {"1", "0"};
  deputy.record()->with([&](JobRecord& own) { own = record; });
  const Registration own{record.config, record.rosters[0]->members[0], kShortTimeouts.peer, "",
                         false};
  ControlClient client({first, "it", kShortTimeouts, "1", deputy.record()}, Control::kRegister,
                       Writer(kProtocolVersion, own), [](Control, Reader&) {});
  const auto run = [&](int milliseconds) {
    advance_clock(std::chrono::milliseconds(milliseconds));
    client.do_due_work();
    deputy.do_due_work();
    for (const Letter& letter : std::exchange(network.letters, {})) {
      letter.to->receive(letter.label, letter.payload);
    }
  };
  for (int step = 0; step < kMaxDeputySteps && !script.is_over(); ++step) {
    const uint32_t choice = script.below(5);
    MockLink& link =
        choice == 0 ? network.accept("1") : *network.links[script.below(network.links.size())];
    if (choice < 3) {
      const Control type = script.one_of(
          {Control::kRegister, Control::kNews, Control::kRollCall, Control::kRedirect,
           Control::kGathering, Control::kSuccessors, Control::kStandbys, Control::kHeartbeat,
           Control::kStatus, Control::kReady, Control::kFinished, Control::kGoodbye});
      Bytes payload =
          copy_of(succession_fields(script, type, record).finish(deputy.channel().pool));
      script.garble(payload);
      link.receive({static_cast<std::byte>(type)}, payload);
    } else if (choice == 3) {
      link.break_off();
    } else {
      for (uint32_t left = script.below(16); left != 0; --left) run(500);
    }
    run(1);
  }
}

}  // namespace bps::test

// Members that join, report, suspend and vanish in any order, and whose messages may be garbled.
#include "ps_core/control/membership.h"
#include "tests/fuzz/wire/clock.h"
#include "tests/fuzz/wire/network.h"
#include "tests/fuzz/wire/parts.h"

namespace bps::fuzz {
namespace {

constexpr int kMostSchedulerSteps = 64;

Terms some_terms(Script& script) {
  return {1 + script.below(3), script.below(3), "tcp", true, script.below(3)};
}

Application some_application(Script& script, const Terms& terms) {
  Application application{terms, {}, 60, "", script.flag()};
  Member& member = application.member;
  member.is_server = script.flag();
  member.worker_id = static_cast<int32_t>(script.below(4)) - 1;
  member.local_size = 1 + script.below(2);
  member.local_rank = script.below(member.local_size);
  member.launch = member.place = std::to_string(script.below(4));
  member.process = member.launch + std::to_string(member.local_rank);
  member.lanes.resize(1 + script.below(2), {"network", "local"});
  if (script.flag()) application.terms = some_terms(script);
  return application;
}

Writer some_fields(Script& script, Control type, const Terms& terms) {
  switch (type) {
    case Control::kJoin:
      return Writer(kProtocolVersion, some_application(script, terms));
    case Control::kAbort:
      return Writer(Cause::kSystem, std::string("why"));
    case Control::kStalled:
      return Writer(Stall{0, script.one_of<std::vector<int32_t>>({{}, {0}, {1, 0}}), "tensor",
                          script.one_of({1.0, 100.0}), static_cast<Concern>(script.below(4)), 1});
    case Control::kReply:
      return Writer(Testimony{script.flag(), script.flag(), script.flag(), script.below(3),
                              script.one_of({0.0, 9.0}), script.one_of({"", "last"}),
                              script.one_of({"", "other"})});
    case Control::kBrokenLink:
      return Writer(BrokenLink{script.below(8), static_cast<uint16_t>(script.below(2)),
                               script.flag(), "address", "reason"});
    case Control::kProbe:
      return Writer(uint64_t{script.below(4)});
    case Control::kStatus:
      return Writer(kProtocolVersion);
    case Control::kClock:
      return Writer(1.0);
    case Control::kRecord:
      return Writer(std::string(script.one_of({"", "folder"})));
    case Control::kSample:
      return Writer(uint64_t{script.below(4)}, std::string("sample"));
    default:
      return Writer();
  }
}

}  // namespace

void play_scheduler(Script& script) {
  reset_clock();
  Network network;
  const Terms terms = some_terms(script);
  Membership membership(terms, {"tcp", "here", ""}, {60, 100});
  const std::string address = membership.channel().van->listen("");
  const auto send = [&](MockLink& link, Control type) {
    Bytes payload = copy_of(some_fields(script, type, terms).finish(membership.channel().pool));
    script.garble(payload);
    link.receive({static_cast<std::byte>(type)}, payload);
  };
  for (int step = 0; step < kMostSchedulerSteps && !script.is_over() && !membership.may_leave();
       ++step) {
    const uint32_t choice = network.links.empty() ? 0 : script.below(6);
    if (choice == 0) {
      send(network.accept(address), Control::kJoin);
    } else if (choice == 1) {
      send(network.accept(address), static_cast<Control>(script.below(32)));
    } else if (choice == 2) {
      MockLink& link = *network.links[script.below(network.links.size())];
      send(link, static_cast<Control>(script.below(32)));
    } else if (choice == 3) {
      const Control type = script.one_of({Control::kReady, Control::kHeartbeat, Control::kSuspended,
                                          Control::kReply, Control::kProbe});
      for (const auto& link : network.links) send(*link, type);
    } else if (choice == 4) {
      network.links[script.below(network.links.size())]->break_off();
    } else {
      // In short turns, or the scheduler would think that it had been stopped itself.
      for (uint32_t left = script.below(128); left != 0; --left) {
        advance_clock(std::chrono::seconds(1));
        membership.attend();
      }
    }
    advance_clock(std::chrono::milliseconds(1));
    membership.attend();
  }
}

}  // namespace bps::fuzz

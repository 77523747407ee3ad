// The control messages between the scheduler and the members, and the Channel that carries them.
#pragma once

#include <algorithm>

#include "ps_core/control/registration.h"
#include "ps_core/failure.h"
#include "transports/poller.h"
#include "transports/wire.h"

namespace bps {

// Roles with different versions refuse each other. Raise the version with any change to a message.
constexpr uint32_t kProtocolVersion = 12;

// The type of a control message. Each comment gives the sender, and then the message's fields.
// M is a member (a rank or a server), S the scheduler, D a deputy, and C a status client such as
// `bps status`.
//
// kRegister, kAbort and kStatus must keep their numbers and first fields for ever, so that any two
// versions can tell each other that they differ.
enum class Control : uint8_t {
  kRegister,  // M: protocol version, Registration, Standing
  kAbort,     // M or S: Cause, message
  // M: its time, and the last that it has had from S. S: that member's time, its own, and the
  // seconds since every rank was known to follow it. D: nothing.
  kHeartbeat,
  kMembers,       // S: some of the members on the receiver's machine. See briefing.h.
  kRosterEnd,     // S: job id, generation, the receiver's roster index, the keepers' deputies
  kReady,         // M, when all of its links work
  kStart,         // S, when all members are ready
  kStalled,       // M: Stall
  kQuery,         // S, to learn a rank's state of one operation: the group's key, tensor name
  kReply,         // M: OperationStatus
  kWarning,       // S: a text for the member's log
  kDeadlocked,    // S: the group's key, and the name of a tensor that will not be matched soon
  kFinished,      // M
  kSuspended,     // M
  kPeerFinished,  // S, when the first rank has finished or suspended
  kRelease,       // S, when the job has ended well, or the member has registered over a new link
  kRegrouping,    // S: why the generation has ended, or "" if all ranks have suspended
  kNewcomers,     // S, when new workers wait to enter an elastic job
  kBrokenLink,    // M: BrokenLink
  kProbe,         // S: a number. M: the same number, to show that it is alive
  kServerChange,  // S: ServerChange
  kClock,         // M, while it records: its time. S: that time, and its own
  kRecord,        // A rank, and S to the servers: the folder of a recording, or "" at its end
  // S to M: a request id. M: that id, and its Identity and Sample as one string. S to C: the
  // member's tag, and that string.
  kSample,
  kMemberStatus,  // S to C: MemberStatus
  kHoldingUp,     // S, to a rank that a stall waits for: the tensor's name
  // Tables. See scheduler/holder_list.h.
  kHold,         // A rank, at its first table. S, to a member that is to hold: the generation's id
  kHolding,      // M: that id, whether it is leaving, and where its holders listen
  kHolderNews,   // S: HolderNews, or nothing once the first list is complete
  kUnreachable,  // A rank: the id of a holder's process, and why it cannot be reached
  kStatus = 31,  // C: protocol version. S: its own version, and an Overview if they are equal
  kGoodbye,      // M, as it hangs up for good
  // A lost scheduler. See docs/internals/succession.md.
  kSuccessors,  // S: the addresses of the deputies that may take over, in order
  kStandbys,    // S, to those deputies' ranks: a Standby for each server that is in no roster
  kRedirect,    // D or S: where the scheduler listens
  // D, which is taking over, to each member that comes: how many items of News the deputy has. M,
  // once it has sent the later items: nothing.
  kGathering,
  kNews,      // M, in answer: an index, and that News
  kRollCall,  // D, which is taking over, to an absent member's deputy: its Takeover::Claim
  // The other parts of a briefing, which precede kRosterEnd.
  kOutline,      // S: some entries of the outline
  kAddresses,    // S: some of the addresses that the receiver must dial
  kWholeRoster,  // S, to a keeper: some of the roster's members
};

// How to reach a scheduler.
struct ControlAddress {
  std::string van;
  std::string address;
  Security security;
};

// All times are in seconds.
struct Timeouts {
  double peer = 60;           // BYTEPS_TIMEOUT: how long a peer may be silent.
  double start = 600;         // BYTEPS_START_TIMEOUT: how long a generation may take to assemble.
  double stall_warning = 60;  // BYTEPS_STALL_WARNING. Zero means never.
  double stall = 1800;        // BYTEPS_STALL_TIMEOUT. Zero means never.
  // Whether `start` counts from the first rank's registration. A launcher's scheduler sets this,
  // since it cannot know how long its ranks take to call init().
  bool starts_with_a_rank = false;

  // How long a peer may be silent, if its line has to heal after an outage of `peer` seconds.
  double silence() const { return peer + kHealingSeconds; }
  // The intervals between two heartbeats, and between two "still waiting" warnings.
  double heartbeat() const { return heartbeat_seconds(peer); }
  double reminder() const { return std::clamp(start / 4, 1.0, 30.0); }
};

// A van for control messages, with its poller and pool. One thread owns it: a member's control
// thread or deputy, or the scheduler's thread.
struct Channel final : private Receiver {
  // `process_address` is as in VanContext.
  Channel(const ControlAddress& address, double timeout, const std::string& process_address = "")
      : van_name(address.van),
        context{poller, pool, *this, timeout, {}, address.security, process_address},
        van(another_van()) {}

  std::unique_ptr<Van> another_van() const { return make_van(van_name, context); }

  static void send_payload(Link& link, Control type, Buffer payload) {
    link.send(Label{static_cast<std::byte>(type)}, std::move(payload));
  }
  template <typename... T>
  void send(Link& link, Control type, const T&... fields) {
    send_payload(link, type, Writer(fields...).finish(pool));
  }
  void send(Link& link, const Failure& failure) {
    send(link, Control::kAbort, failure.cause(), std::string(failure.what()));
  }

  // Sends what is queued, sleeps for `seconds` at most, and delivers what has arrived.
  void poll(double seconds) {
    const std::array vans{van.get(), status_van.get(), signpost_van.get()};
    const bool idle = std::all_of(vans.begin(), vans.end(), [](Van* one) {
      return one == nullptr || (!one->progress() && one->arm());
    });
    poller.wait(std::chrono::milliseconds(idle ? static_cast<int>(seconds * 1000) + 1 : 0));
    for (Van* one : vans) {
      if (one != nullptr) one->progress();
    }
  }

  Receiver* receiver = nullptr;  // The owner must set this before the first poll().
  // The vans come last, so that they release their buffers before the pool is destroyed.
  Poller poller;
  Pool pool;
  std::string van_name;
  VanContext context;
  std::unique_ptr<Van> van;
  std::unique_ptr<Van> status_van;    // Only a scheduler has this one, for `bps status`.
  std::unique_ptr<Van> signpost_van;  // Only a deputy has this one. See deputy.h.

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override {
    receiver->on_message(link, label, std::move(payload));
  }
  void on_closed(Link& link, const std::string& reason) override {
    receiver->on_closed(link, reason);
  }
};

inline Control type_of(const Label& label) { return static_cast<Control>(label[0]); }

inline Failure other_version() {
  return {Cause::kConfig,
          "A role runs another version of byteps_like than the scheduler. Install the same version "
          "on every host."};
}

inline Failure read_failure(Reader& reader) {
  const auto cause = reader.get<Cause>();
  if (cause > Cause::kSystem) throw Garbled();
  return {cause, reader.get<std::string>().substr(0, kMaxPayload / 4)};
}

}  // namespace bps

// The control messages, and a thread's means to exchange them.
#pragma once

#include <algorithm>

#include "ps_core/control/application.h"
#include "ps_core/failure.h"
#include "transports/poller.h"
#include "transports/wire.h"

namespace bps {

// Roles with different numbers refuse each other. Raise it with any change to any message.
constexpr uint32_t kProtocolVersion = 5;

// Fields follow each name. M is a member, S the scheduler. A is `bps status`. kJoin, kAbort and
// kStatus keep their numbers and first fields for ever, so that any two versions can tell each
// other that they differ.
enum class Control : uint8_t {
  kJoin,          // M: protocol version, Application
  kAbort,         // Both: Cause, message
  kHeartbeat,     // Both
  kMembers,       // S: some of the roster's members
  kRosterEnd,     // S: job id, generation, the receiver's seat
  kReady,         // M: all of its links work
  kStart,         // S
  kStalled,       // M: Stall
  kQuery,         // S: the group's key, tensor name
  kReply,         // M: Testimony
  kNotice,        // S: a warning to show
  kCrossed,       // S: the group's key, and the name of a tensor that will not be matched soon
  kFinished,      // M
  kSuspended,     // M
  kPeerFinished,  // S: the first rank has done either
  kRelease,       // S: the job has ended well, or goes on over another link
  kRecess,        // S: why the generation has ended, or "" if all have suspended
  kNewcomers,     // S: workers wait to join
  kBrokenLink,    // M: BrokenLink
  kProbe,         // S: a number. M: the same, to show that it is alive
  kServerChange,  // S: ServerChange
  kClock,         // M, while it records: its time. S: that, and its own
  kRecord,        // A rank, and S to servers: the folder of a recording, or "" at its end
  kSample,  // S: a ticket. M: that, and its Identity and Sample as a string. S to A: a tag, and
            // that
  kRole,    // S to A: RoleStatus
  kStatus = 31,  // A: protocol version. S: its own, and an Overview if they are the same
};

struct ControlAddress {
  std::string van;
  std::string address;
  std::string key;
};

struct Timeouts {
  double peer = 60;
  double start = 600;
  double stall_warning = 60;  // Zero means never, for both.
  double stall = 1800;
  bool starts_with_a_rank = false;  // A launcher's scheduler cannot know when its ranks will join.

  double heartbeat() const { return std::min(1.0, peer / 4); }
  double reminder() const { return std::clamp(start / 4, 1.0, 30.0); }
};

// Members are in this order so that the van lets go of its buffers before the pool ends.
struct Channel {
  Channel(const ControlAddress& address, Receiver& receiver, double timeout)
      : van(make_van(address.van, {poller, pool, receiver, timeout, {}, address.key})) {}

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

  // Sends, sleeps for `seconds` at most, and delivers what has come.
  void turn(double seconds) {
    const auto is_idle = [](Van& one) { return !one.progress() && one.arm(); };
    const bool idle = is_idle(*van) && (side_van == nullptr || is_idle(*side_van));
    poller.wait(std::chrono::milliseconds(idle ? static_cast<int>(seconds * 1000) + 1 : 0));
    van->progress();
    if (side_van != nullptr) side_van->progress();
  }

  Poller poller;
  Pool pool;
  std::unique_ptr<Van> van;
  std::unique_ptr<Van> side_van;  // A scheduler's, for `bps status`.
};

inline Control type_of(const Label& label) { return static_cast<Control>(label[0]); }

inline Failure read_failure(Reader& reader) {
  const auto cause = reader.get<Cause>();
  if (cause > Cause::kSystem) throw Garbled();
  return {cause, reader.get<std::string>().substr(0, kMaxPayload / 4)};
}

}  // namespace bps

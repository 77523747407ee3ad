// The scheduler's answer to `bps status`, and the call that asks for it.
#pragma once

#include "ps_core/control/channel.h"

namespace bps {

// A scheduler also listens on an abstract socket whose name has this prefix. There it answers its
// own user without a token.
std::string status_socket_prefix();

struct Overview {
  enum Stage : uint8_t { kGathering, kRunning, kRegrouping, kEnded };
  Stage stage = kGathering;
  std::string detail;  // Who is missing, or why the job has ended.
  uint32_t roles = 0;  // How many kMemberStatus messages follow.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.stage, self.detail, self.roles);
  }
};

// One rank or server, as the scheduler sees it.
struct MemberStatus {
  enum State : uint8_t { kWaiting, kRunning, kFinished, kAway, kLost };
  int32_t tag = 0;  // Identifies the member in a later kSample message.
  State state = kWaiting;
  bool is_server = false;
  int32_t rank = -1;
  std::string location;
  double silent = 0;  // Seconds since the scheduler heard from it.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.tag, self.state, self.is_server, self.rank, self.location, self.silent);
  }
  // Whether the scheduler asks this member for a sample. A server that waits may hold tables.
  bool is_asked() const {
    return state == kRunning || state == kFinished || (state == kWaiting && is_server);
  }
};

struct Status {
  Overview overview;
  // Each member, with its serialized Identity and Sample. That string is empty if the member did
  // not answer in time.
  std::vector<std::pair<MemberStatus, std::string>> roles;
};

// Asks a scheduler, and waits on the calling thread for `timeout` seconds at most. Throws a Failure
// whose text is meant to follow the scheduler's name.
Status ask_status(const ControlAddress& address, double timeout);

}  // namespace bps

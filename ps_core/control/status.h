// What `bps status` hears from a scheduler, and how it asks.
#pragma once

#include "ps_core/control/channel.h"

namespace bps {

// A scheduler also answers its own user, with no token, on an abstract socket that begins so.
std::string status_socket_prefix();

struct Overview {
  enum Stage : uint8_t { kGathering, kRunning, kRecess, kEnded };
  Stage stage = kGathering;
  std::string detail;  // Who is missing, or why the job has ended.
  uint32_t roles = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.stage, self.detail, self.roles);
  }
};

struct RoleStatus {
  enum State : uint8_t { kWaiting, kRunning, kFinished, kAway, kLost };
  int32_t tag = 0;
  State state = kWaiting;
  bool is_server = false;
  int32_t rank = -1;
  std::string place;
  double silent = 0;  // Seconds since the scheduler heard from it.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.tag, self.state, self.is_server, self.rank, self.place, self.silent);
  }
  bool is_asked() const { return state == kRunning || state == kFinished; }
};

struct Status {
  Overview overview;
  // Each with its Identity and Sample as it sent them, or with nothing if it did not in time.
  std::vector<std::pair<RoleStatus, std::string>> roles;
};

// Waits `patience` seconds at most. Throws a Failure, whose text follows the scheduler's name.
Status ask_status(const ControlAddress& address, double patience);

}  // namespace bps

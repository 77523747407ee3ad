// A process, as the scheduler knows it.
#pragma once

#include <limits>

#include "ps_core/control/channel.h"

namespace bps {

struct Peer : Application {
  enum class State : uint8_t {
    kWaiting,  // For a generation to take it in.
    kSeated,
    kAway,  // Its generation has ended. It may come back over a new link.
    kGone,  // Its link may stay open, so that it can read why when it wakes up.
  };

  Peer(Application application, Channel& line, Link& own, double time)
      : Application(std::move(application)),
        channel(line),
        link(own.shared_from_this()),
        came_at(time),
        last_heard(time) {}

  template <typename... T>
  void send(const T&... message) const {
    if (!is_gone()) channel.send(*link, message...);
  }
  // Without a failure, its job has ended well.
  void dismiss(const std::optional<Failure>& failure) {
    if (failure) {
      send(*failure);
    } else {
      send(Control::kRelease);
    }
    state = State::kGone;
  }
  bool is_gone() const { return state == State::kGone; }
  bool is_newcomer() const { return former_rank == kNoRank; }

  static constexpr int32_t kNoRank = std::numeric_limits<int32_t>::max();

  Channel& channel;
  std::shared_ptr<Link> link;
  double came_at;
  double last_heard;
  State state = State::kWaiting;
  int32_t former_rank = kNoRank;
  uint32_t broken_links = 0;  // That it was an end of, in any generation.
  bool is_ready = false;
  bool stands_by = false;
  bool has_finished = false;
  bool has_suspended = false;
  std::string fate;  // Of a lost server, until the user has been told.
};

using Peers = std::vector<std::shared_ptr<Peer>>;

}  // namespace bps

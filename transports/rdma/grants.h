// The receiving end's grants for one link's large messages. The van's thread owns them.
//
// A *grant* is memory for one payload. Both ends pair the grants with the messages by one rule, so
// neither has to tell the other: each message takes the oldest unused grant that is large enough,
// and the smaller ones before that are void.
//
// A grant may therefore come before its message is announced. With such *standing* grants the
// sender need not wait for a round trip. Their number rises whenever the sender has found none, and
// slowly falls otherwise. So they come to hold the link's rate times its delay.
#pragma once

#include <deque>

#include "transports/rdma/hub.h"

namespace bps::rdma {

// As it travels to the sender.
struct Grant {
  Target target;
  uint32_t size;
  uint32_t path;
};

// A message that has been announced, or a small one.
struct Incoming {
  Label label;
  uint32_t size;
  // A small message's bytes. For a large one that has no grant yet, the receiver's own memory if
  // the write can go straight there.
  Buffer payload = {};
  bool is_large = false;
  std::optional<uint32_t> landing = std::nullopt;
};

class Grants {
 public:
  Grants(Hub& hub, uint32_t link) : hub_(hub), link_(link) {}

  void add_path(size_t rail) { paths_.push_back({rail}); }  // The first is for packets only.
  // `message` must stay where it is until it has a landing.
  void on_announced(Incoming& message, bool found_no_grant);
  void on_landed(const Landing& landing);
  // Makes the grants that are due. Returns false if a message has to wait for memory.
  bool update();
  // Forgets all messages and grants. Returns the landings of the standing ones.
  std::vector<uint32_t> clear();

  std::deque<Grant> unsent;

 private:
  struct OnPath {
    size_t rail;
    size_t expected_bytes = 0;
    uint64_t carried_bytes = 0;  // Of all messages so far.
  };

  void follow_demand(const Incoming& message, bool found_no_grant);
  void assign(Incoming& message, uint32_t landing);
  uint32_t best_path() const;
  uint32_t grant(Buffer buffer);

  Hub& hub_;
  uint32_t link_;
  std::vector<OnPath> paths_;
  std::deque<Incoming*> ungranted_;
  std::deque<uint32_t> standing_;  // Their landings. One of these two queues is always empty.
  size_t standing_bytes_ = 0;      // Of this link. Landings counts those of the whole van.

  // The demand is reviewed after each period, which is some round trips' worth of messages.
  size_t wanted_standing_ = 0;  // A count.
  size_t standing_size_ = 0;
  struct Period {
    size_t messages = 0;
    size_t largest = 0;
    bool lacked_grant = false;
  } period_;
  // Since a payload could last land straight in the receiver's own memory.
  size_t messages_since_direct_ = SIZE_MAX / 2;
};

}  // namespace bps::rdma

// Wakes an RDMA van's thread from the poller, at a completion on an armed rail or by a timer. That
// thread owns it.
#pragma once

#include <deque>

#include "transports/poller.h"
#include "transports/rdma/rail.h"

namespace bps::rdma {

class Waker {
 public:
  Waker(Poller& poller, const Rails& rails);

  void wake_in(std::chrono::nanoseconds delay);
  void wake_within(std::chrono::nanoseconds delay);  // Leaves a running timer as it is.
  void cancel();

 private:
  class RailWatcher final : Poller::Watcher {
   public:
    RailWatcher(Poller& poller, Rail& rail, int descriptor);
    ~RailWatcher() override { poller_.remove(descriptor_); }

   private:
    void on_ready(uint32_t /*events*/) override { rail_.on_wake(); }

    Poller& poller_;
    Rail& rail_;
    Fd descriptor_;
  };

  Fd timer_;
  std::chrono::steady_clock::time_point rings_at_;
  std::deque<RailWatcher> watchers_;
};

}  // namespace bps::rdma

// Poller, the epoll set in which a thread sleeps for all of its vans at once. That thread owns it.
#pragma once

#include <chrono>
#include <cstdint>

#include "transports/system.h"

namespace bps {

// A doorbell is an eventfd. Ringing it wakes a poller from any thread, or from another process that
// was given the descriptor.
Fd make_doorbell();
void ring(const Fd& doorbell);

class Poller {
 public:
  // A watcher that is removed during wait() may still be called in that wait(), so it must outlive
  // the call.
  class Watcher {
   public:
    virtual ~Watcher() = default;
    virtual void on_ready(uint32_t events) = 0;
  };

  Poller();
  void add(const Fd& fd, uint32_t events, Watcher* watcher);  // `events` are epoll's.
  void change(const Fd& fd, uint32_t events, Watcher* watcher);
  void remove(const Fd& fd);
  void add_doorbell(const Fd& doorbell);

  void wait(std::chrono::milliseconds timeout);
  // Sleeps as wait() does, but calls no watcher, so another thread may use the poller meanwhile.
  // Returns whether wait() has a watcher to call. An edge-triggered watcher would miss its event.
  bool sleep(std::chrono::milliseconds timeout) const;
  void wake() const { ring(doorbell_); }  // Any thread may call this.

  // While this is set, vans do not ring their peers' doorbells, and so cannot be armed. It is for a
  // thread that stays awake, and expects its peers to look for its messages by themselves.
  void hold_back_rings(bool holds) { holds_back_rings_ = holds; }
  bool holds_back_rings() const { return holds_back_rings_; }

 private:
  void control(int operation, const Fd& fd, uint32_t events, Watcher* watcher);

  Fd epoll_;
  Fd doorbell_;
  bool holds_back_rings_ = false;
};

}  // namespace bps

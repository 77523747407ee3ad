// The one place where a thread sleeps, for all of its vans at once.
#pragma once

#include <chrono>
#include <cstdint>

#include "transports/system.h"

namespace bps {

// Wakes a poller from any thread, or from another process that was given the descriptor.
Fd make_doorbell();
void ring(const Fd& doorbell);

class Poller {
 public:
  // A watcher that is removed during wait() may still be called in it, so it must outlive the call.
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
  void wake() const { ring(doorbell_); }  // The only call that other threads may make.

 private:
  void control(int operation, const Fd& fd, uint32_t events, Watcher* watcher);

  Fd epoll_;
  Fd doorbell_;
};

}  // namespace bps

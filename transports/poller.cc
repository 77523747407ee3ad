#include "transports/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace bps {

Fd make_doorbell() {
  return Fd::open_or_throw("create an eventfd",
                           [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
}

void ring(const Fd& doorbell) { eventfd_write(doorbell.get(), 1); }

Poller::Poller()
    : epoll_(Fd::open_or_throw("create an epoll set", [] { return epoll_create1(EPOLL_CLOEXEC); })),
      doorbell_(make_doorbell()) {
  add_doorbell(doorbell_);
}

void Poller::add(const Fd& fd, uint32_t events, Watcher* watcher) {
  control(EPOLL_CTL_ADD, fd, events, watcher);
}

void Poller::change(const Fd& fd, uint32_t events, Watcher* watcher) {
  control(EPOLL_CTL_MOD, fd, events, watcher);
}

void Poller::remove(const Fd& fd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd.get(), nullptr); }

// Edge-triggered, so each ring wakes the thread and nobody has to read the counter.
void Poller::add_doorbell(const Fd& doorbell) { add(doorbell, EPOLLIN | EPOLLET, nullptr); }

void Poller::control(int operation, const Fd& fd, uint32_t events, Watcher* watcher) {
  epoll_event event{events, {watcher}};
  if (epoll_ctl(epoll_.get(), operation, fd.get(), &event) != 0) throw_errno("watch a descriptor");
}

void Poller::wait(std::chrono::milliseconds timeout) {
  std::array<epoll_event, 64> events;
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(timeout.count()));
  if (count < 0 && errno != EINTR) throw_errno("wait for the network");
  for (int i = 0; i < count; ++i) {
    const epoll_event& event = events[static_cast<size_t>(i)];
    if (event.data.ptr != nullptr) static_cast<Watcher*>(event.data.ptr)->on_ready(event.events);
  }
}

bool Poller::sleep(std::chrono::milliseconds timeout) const {
  std::array<epoll_event, 64> events;
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(timeout.count()));
  if (count < 0) return errno != EINTR;  // wait() reports the error.
  return std::any_of(events.begin(), events.begin() + count,
                     [](const epoll_event& event) { return event.data.ptr != nullptr; });
}

}  // namespace bps

// Wakes an RDMA van's thread at a completion on an armed rail. That thread owns it.
#pragma once

#include <fcntl.h>
#include <sys/epoll.h>

#include "transports/poller.h"
#include "transports/rdma/rail.h"

namespace bps::rdma {

class RailWatcher final : Poller::Watcher {
 public:
  // `descriptor` is one of the rail's wake_descriptors().
  RailWatcher(Poller& poller, Rail& rail, int descriptor)
      : poller_(poller), rail_(rail), descriptor_(Fd::open_or_throw("watch " + rail.info.name, [&] {
          return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
        })) {
    poller.add(descriptor_, EPOLLIN, this);
  }
  ~RailWatcher() override { poller_.remove(descriptor_); }

 private:
  void on_ready(uint32_t /*events*/) override { rail_.on_wake(); }

  Poller& poller_;
  Rail& rail_;
  Fd descriptor_;
};

}  // namespace bps::rdma

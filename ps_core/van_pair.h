// The two vans of a thread that moves tensors or rows: shared memory for the peers on its machine,
// and the job's van for the others. That thread owns them.
#pragma once

#include "ps_core/member.h"
#include "transports/poller.h"
#include "transports/pool.h"
#include "transports/van.h"

namespace bps {

struct VanOptions {
  std::string van;  // For the network. It is empty in a job on one machine.
  double timeout;   // Seconds that a peer may stay silent.
  DeviceOptions devices;
  Security security;
};

struct VanPair {
  VanPair(Poller& own_poller, Pool& pool, Receiver& receiver, const VanOptions& options)
      : poller(own_poller) {
    const VanContext context{poller,          pool, receiver, options.timeout, options.devices,
                             options.security};
    local = make_van("shm", context);
    if (!options.van.empty()) network = make_van(options.van, context);
  }

  // These three are as in Van, for both vans. `where` is for the network's.
  EndpointAddress listen(const std::string& where) const {
    return {network != nullptr ? network->listen(where) : "", local->listen("")};
  }
  bool progress() const {
    bool called = local->progress();
    if (network != nullptr) called |= network->progress();
    return called;
  }
  bool arm() const { return local->arm() && (network == nullptr || network->arm()); }

  // Sends what is queued, and delivers what has arrived. If there was nothing, it sleeps until
  // there is, or until the poller is woken.
  void poll(std::chrono::milliseconds longest_sleep) const {
    const bool is_idle = !progress() && arm();
    poller.wait(is_idle ? longest_sleep : std::chrono::milliseconds(0));
  }

  Poller& poller;
  std::unique_ptr<Van> local;
  std::unique_ptr<Van> network;  // Null in a job on one machine.
};

}  // namespace bps

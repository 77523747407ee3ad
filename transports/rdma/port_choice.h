// Chooses which of a host's ports a van opens. It calls no driver.
#pragma once

#include "transports/rdma/rail.h"

namespace bps::rdma {

// Keeps only the fastest ports, since every sum would wait for a slower one. Returns a phrase for
// each port that it has removed. A port of unknown speed stays.
std::vector<std::string> remove_slow_ports(std::vector<Offer>& ports);

// Returns the ports of one of the host's threads, whose rates are that thread's share of them.
//
// The ports of each network are dealt out separately, so that every thread reaches every network.
// All threads get equally many, and all ports equally many threads. The ports go in the order of
// their NUMA nodes, which is the order in which launchers place ranks.
std::vector<Offer> deal_ports(std::vector<Offer> ports, const DeviceOptions& options);

}  // namespace bps::rdma

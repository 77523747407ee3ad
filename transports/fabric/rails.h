// The rails of the libfabric driver.
//
// On a card, the paths share their endpoints, since each takes megabytes of locked memory. There is
// one for writes and one for packets, because an endpoint sends its posts in order.
//
// A software provider gets an endpoint for each path. Closing an endpoint is the only way to make a
// provider let go of a buffer, so only such a path can be lent a tensor. And `shm` completes an
// endpoint's posts in order, so that one silent peer would stop all others.
#pragma once

#include "transports/fabric/domain.h"

namespace bps::fabric {

// The rail has an endpoint for each path if `info.stops_with_path` is set.
std::unique_ptr<rdma::Rail> open_rail(const fi_info& attributes, const rdma::RailInfo& info);

}  // namespace bps::fabric

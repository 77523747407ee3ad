// Loads an RDMA driver: the shared object that lies beside the core's. It is never unloaded.
#pragma once

#include "transports/rdma/rail.h"

namespace bps::rdma {

using Driver = decltype(&bps_offer_rails);

// Throws a std::runtime_error that says what to install.
Driver load_driver(const std::string& name);

}  // namespace bps::rdma

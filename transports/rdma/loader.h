// Finds a driver's shared object beside the core's, and loads it for good.
#pragma once

#include "transports/rdma/rail.h"

namespace bps::rdma {

using Driver = decltype(&bps_open_rails);

// Throws std::runtime_error with what to install.
Driver load_driver(const std::string& name);

}  // namespace bps::rdma

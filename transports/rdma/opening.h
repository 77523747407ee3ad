// Opens the rails of one van: asks the driver for the host's ports, chooses this thread's, and
// tells the user which.
#pragma once

#include "transports/rdma/hub.h"

namespace bps::rdma {

// `driver` is "verbs" or "fabric". Throws a VanError with the cause and the next step.
std::unique_ptr<Hub> open_hub(const std::string& driver, const Request& request, Pool& pool);

}  // namespace bps::rdma

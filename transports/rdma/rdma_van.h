// The van for RDMA devices. `driver` is "verbs" or "fabric". Its addresses are those of the TCP
// van.
#pragma once

#include "transports/van.h"

namespace bps {

std::unique_ptr<Van> make_rdma_van(const std::string& driver, const VanContext& context);

}  // namespace bps

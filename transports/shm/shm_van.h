// The shared-memory van, for processes of one user on one host. Its addresses are the names of
// abstract Unix sockets, and listen("") picks an unused one.
#pragma once

#include "transports/van.h"

namespace bps {

std::unique_ptr<Van> make_shm_van(const VanContext& context);

}  // namespace bps

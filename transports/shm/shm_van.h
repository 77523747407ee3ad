// Messages through anonymous shared memory, between processes of one user on one host.
// Addresses are names of abstract Unix sockets. listen("") picks an unused one.
#pragma once

#include "transports/van.h"

namespace bps {

std::unique_ptr<Van> make_shm_van(const VanContext& context);

}  // namespace bps

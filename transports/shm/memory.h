// Memory without a name, and how its descriptors pass over a Unix socket. Any thread may call
// these.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "transports/system.h"

namespace bps::shm {

Fd create_shared_memory(size_t bytes);
// Whether a peer's descriptor is such memory, of that size.
bool is_shared_memory(const Fd& memory, size_t bytes);

// Sends up to three descriptors, with some bytes. Returns false with errno set.
bool send_descriptors(const Fd& socket, std::string bytes, const std::vector<int>& descriptors);
// Fills `bytes` as recv() would, and returns the same. Throws if this process may open no more.
ssize_t receive_descriptors(const Fd& socket, std::string& bytes, std::vector<Fd>& descriptors);

}  // namespace bps::shm

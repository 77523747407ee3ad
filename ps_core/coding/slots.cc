#include "ps_core/coding/slots.h"

#include <algorithm>

#include "ps_core/coding/large_buffer.h"
#include "transports/van.h"

namespace bps {

std::byte* Slots::open(const Slot& slot, size_t bytes) {
  std::vector<std::byte>& held = slots_[slot];
  if (held.size() != bytes) held.assign(bytes, std::byte{});
  return held.data();
}

Buffer Slots::access(const ChunkSpec& spec, const Buffer& payload, Pool& pool) {
  const Service service = spec.service;
  if (payload.size() != (service == Service::kWrite ? spec.bytes() : 0)) throw Garbled();
  if (service == Service::kDrop) {
    slots_.erase(spec.slot);
    return {};
  }
  std::byte* held = open(spec.slot, spec.bytes());
  if (service == Service::kWrite) {
    std::copy_n(payload.data(), payload.size(), held);
    return {};
  }
  Buffer copy = take_any_size(pool, spec.bytes());  // The slot may change while this is being sent.
  std::copy_n(held, copy.size(), copy.data());
  return copy;
}

}  // namespace bps

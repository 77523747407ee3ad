#include "ps_core/coding/slots.h"

#include <algorithm>
#include <array>

#include "ps_core/coding/large_buffer.h"
#include "ps_core/kernels/sum.h"
#include "transports/van.h"

namespace bps {

std::byte* Slots::open(const Slot& slot, size_t bytes) {
  std::vector<std::byte>& held = slots_[slot];
  if (held.size() != bytes) held.assign(bytes, std::byte{});
  return held.data();
}

Buffer Slots::access(const ChunkSpec& spec, const Buffer& payload, Pool& pool) {
  const Service service = spec.service;
  const bool brings_values = service != Service::kRead && service != Service::kDrop;
  if (payload.size() != (brings_values ? spec.bytes() : 0)) throw Garbled();
  if (service == Service::kDrop) {
    slots_.erase(spec.slot);
    return {};
  }
  const bool is_new = slots_.count(spec.slot) == 0;
  std::byte* held = open(spec.slot, spec.bytes());
  if (service == Service::kWrite || (service == Service::kSeed && is_new)) {
    std::copy_n(payload.data(), payload.size(), held);
  } else if (service == Service::kAdd) {
    const std::array<const std::byte*, 2> inputs{held, payload.data()};
    sum_kernels().front().run({spec.dtype, inputs.data(), inputs.size(), held, spec.elements});
  }
  if (service == Service::kWrite) return {};
  Buffer copy = take_any_size(pool, spec.bytes());  // The slot may change while this is being sent.
  std::copy_n(held, copy.size(), copy.data());
  return copy;
}

}  // namespace bps

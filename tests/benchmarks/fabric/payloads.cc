#include "tests/benchmarks/fabric/payloads.h"

#include <sys/mman.h>

#include <cstring>

#include "ps_core/kernels/sum.h"
#include "transports/rdma/rail.h"
#include "transports/system.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker has chosen these names.
extern "C" void* __real_memmove(void* to, const void* from, size_t size);
extern "C" void* __real_mmap(void* at, size_t size, int access, int flags, int file, off_t offset);
extern "C" int __real_madvise(void* at, size_t size, int advice);

namespace bps::simulated {

uint64_t bytes_copied = 0;

namespace {

Slab tensors{};
// The pools and the arenas all lie in this, by which a copy of a payload is told from others.
Slab buffers{nullptr, size_t{1} << 42};
size_t buffers_used = 0;

std::byte* reserve(size_t bytes) {
  void* const memory = __real_mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw_errno("reserve memory");
  return static_cast<std::byte*>(memory);
}

void* copy_unless_payload(void* to, const void* from, size_t size) {
  const auto* const target = static_cast<const std::byte*>(to);
  const bool is_large = size > rdma::kPacketBytes && buffers.contains(target, size);
  if (!is_large && !tensors.contains(target, size)) return __real_memmove(to, from, size);
  bytes_copied += size;
  return to;
}

}  // namespace

const Slab& make_tensors(size_t bytes) {
  tensors = {reserve(bytes), bytes, /*holds_tensors=*/true};
  std::memset(tensors.base, 1, bytes);
  return tensors;
}

extern "C" void* __wrap_memcpy(void* to, const void* from, size_t size) {
  return copy_unless_payload(to, from, size);
}

extern "C" void* __wrap_memmove(void* to, const void* from, size_t size) {
  return copy_unless_payload(to, from, size);
}

extern "C" void* __wrap_mmap(void* /*at*/, size_t size, int /*access*/, int /*flags*/, int /*file*/,
                             off_t /*offset*/) {
  if (buffers.base == nullptr) {
    buffers.base = reserve(buffers.size);
    __real_madvise(buffers.base, buffers.size, MADV_NOHUGEPAGE);
  }
  return buffers.base + std::exchange(buffers_used, buffers_used + size);
}

// The pools ask for huge pages, but most of their memory is never touched here.
extern "C" int __wrap_madvise(void* /*at*/, size_t /*size*/, int /*advice*/) { return 0; }

extern "C" const std::vector<SumKernel>* __wrap__ZN3bps11sum_kernelsEv() {
  static const std::vector<SumKernel> kNone{{"none", [](const Sum&) {}}};
  return &kNone;
}

}  // namespace bps::simulated
// NOLINTEND(bugprone-reserved-identifier)

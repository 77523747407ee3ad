// Preloaded, this counts the bytes that the core copies in large pieces, and the system calls that
// it makes. What libfabric or any other library does is not counted. call_counts.py reads them.
#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace {

constexpr size_t kLeastPayload = 8192;

std::atomic<uintptr_t> core_start{0}, core_end{0};
std::atomic<uint64_t> bytes_copied{0}, system_calls{0};

bool is_in_core(const void* caller) {
  const auto address = reinterpret_cast<uintptr_t>(caller);
  return address >= core_start && address < core_end;
}

int note_core(dl_phdr_info* object, size_t /*size*/, void* /*context*/) {
  if (std::string_view(object->dlpi_name).find("byteps_like/_core.") == std::string_view::npos) {
    return 0;
  }
  for (size_t i = 0; i < object->dlpi_phnum; ++i) {
    const auto& segment = object->dlpi_phdr[i];
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
    core_start = object->dlpi_addr + segment.p_vaddr;
    core_end = core_start + segment.p_memsz;
  }
  return 1;
}

// The checked form has a name of its own, so it needs no lookup, which would itself copy.
extern "C" void* checked_memmove(void*, const void*, size_t, size_t) asm("__memmove_chk");

void* copy(void* to, const void* from, size_t size, const void* caller) {
  if (size >= kLeastPayload && is_in_core(caller)) bytes_copied += size;
  return checked_memmove(to, from, size, size);
}

}  // namespace

extern "C" {

void start_counting() {
  dl_iterate_phdr(note_core, nullptr);
  bytes_copied = system_calls = 0;
}
uint64_t counted_bytes() { return bytes_copied; }
uint64_t counted_system_calls() { return system_calls; }

void* counted_memcpy(void* to, const void* from, size_t size) asm("memcpy");
void* counted_memcpy(void* to, const void* from, size_t size) {
  return copy(to, from, size, __builtin_return_address(0));
}
void* counted_memmove(void* to, const void* from, size_t size) asm("memmove");
void* counted_memmove(void* to, const void* from, size_t size) {
  return copy(to, from, size, __builtin_return_address(0));
}

// All of these take at most six arguments, each in a register.
#define COUNT(name)                                                                                \
  intptr_t counted_##name(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t) asm(#name);  \
  intptr_t counted_##name(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e,              \
                          intptr_t f) {                                                            \
    static const auto real = reinterpret_cast<decltype(&counted_##name)>(dlsym(RTLD_NEXT, #name)); \
    if (is_in_core(__builtin_return_address(0))) ++system_calls;                                   \
    return real(a, b, c, d, e, f);                                                                 \
  }
COUNT(epoll_wait)
COUNT(timerfd_settime)
COUNT(sched_yield)
COUNT(read)
COUNT(write)
COUNT(recv)
COUNT(send)
COUNT(recvmsg)
COUNT(sendmsg)

}  // extern "C"

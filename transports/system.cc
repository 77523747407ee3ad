#include "transports/system.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <random>
#include <system_error>
#include <vector>

namespace bps {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::vector<bool> open;
};

OpenDescriptors& descriptors();

void close_all_in_child() {
  std::vector<bool>& open = descriptors().open;
  for (size_t fd = 0; fd < open.size(); ++fd) {
    if (open[fd]) ::close(static_cast<int>(fd));
    open[fd] = false;
  }
  descriptors().mutex.unlock();
}

OpenDescriptors& descriptors() {
  // Never destroyed: threads may still close descriptors while the process exits.
  static auto* const instance = [] {
    auto* created = new OpenDescriptors;
    pthread_atfork([] { descriptors().mutex.lock(); }, [] { descriptors().mutex.unlock(); },
                   close_all_in_child);
    return created;
  }();
  return *instance;
}

}  // namespace

std::string describe_errno(int error) { return std::generic_category().message(error); }

void throw_errno(const std::string& action) {
  throw std::system_error(errno, std::generic_category(), "cannot " + action);
}

Fd Fd::open(const std::function<int()>& create) {
  OpenDescriptors& all = descriptors();
  const std::lock_guard lock(all.mutex);
  Fd result;
  result.fd_ = create();
  if (result.valid()) {
    const auto index = static_cast<size_t>(result.fd_);
    if (index >= all.open.size()) all.open.resize(index + 1);
    all.open[index] = true;
  }
  return result;
}

Fd Fd::open_or_throw(const std::string& action, const std::function<int()>& create) {
  Fd result = open(create);
  if (!result.valid()) throw_errno(action);
  return result;
}

Fd::~Fd() {
  if (!valid()) return;
  OpenDescriptors& all = descriptors();
  const std::lock_guard lock(all.mutex);
  all.open[static_cast<size_t>(fd_)] = false;
  ::close(fd_);
}

Mapping::Mapping(size_t size, const Fd* shared) : size_(size) {
  const int flags = shared != nullptr ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, shared != nullptr ? shared->get() : -1, 0);
  if (address == MAP_FAILED) throw_errno("map " + std::to_string(size) + " bytes of memory");
  data_ = static_cast<std::byte*>(address);
  madvise(address, size, MADV_DONTFORK);
}

Mapping::~Mapping() { munmap(data_, size_); }

uint64_t random_id() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

}  // namespace bps

#include "transports/rdma/registry.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <system_error>

namespace bps::rdma {
namespace {

std::string size_text(size_t bytes) {
  constexpr size_t kMiB = size_t{1} << 20;
  return bytes != 0 && bytes % kMiB == 0 ? std::to_string(bytes / kMiB) + " MiB"
                                         : std::to_string(bytes >> 10) + " KiB";
}

// The root of a user namespace has the capability, but only the machine's own root counts.
bool may_lock_anything() {
  uint64_t inside = 0, outside = 0, users = ~uint32_t{0};
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> users;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> capabilities{};
  return users == ~uint32_t{0} && syscall(SYS_capget, &header, capabilities.data()) == 0 &&
         (capabilities[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

std::string memory_advice() {
  if (const size_t limit = lockable_bytes(); limit != SIZE_MAX) {
    return "This process may lock " + size_text(limit) +
           " (ulimit -l), whatever a login shell shows. Make the hard limit unlimited where the "
           "role is started: memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity in the "
           "unit of slurmd or another service, or docker's --ulimit memlock=-1. Under Slurm, also "
           "pass --propagate=NONE.";
  }
  return "Locked memory (ulimit -l) is unlimited for this process, so look elsewhere: free memory, "
         "the cgroup's memory.max and rdma.max, vm.max_map_count, and the card's translation "
         "table (log_num_mtt on mlx4). dmesg may say which.";
}

}  // namespace

size_t lockable_bytes() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur == RLIM_INFINITY || may_lock_anything() ? SIZE_MAX : limit.rlim_cur;
}

void Registry::add(const Rails& rails, const Slab& slab, bool peers_write) {
  std::vector<std::unique_ptr<Region>> regions;
  for (const auto& rail : rails) {
    try {
      regions.push_back(rail->register_memory(slab, peers_write));
    } catch (const std::system_error& error) {
      throw std::system_error(error.code(), "cannot register " + size_text(slab.size) + " with " +
                                                rail->info.name + ", beside " + size_text(bytes_) +
                                                " so far");
    }
  }
  regions_.emplace(&slab, std::move(regions));
  bytes_ += slab.size;
}

void Registry::remove(const Slab& slab) { bytes_ -= regions_.erase(&slab) * slab.size; }

const Region* Registry::find(const Buffer& buffer, size_t rail) const {
  const auto found = regions_.find(buffer.slab());
  return found != regions_.end() ? found->second[rail].get() : nullptr;
}

std::string explain(const std::exception& error) {
  const auto* refusal = dynamic_cast<const std::system_error*>(&error);
  if (refusal == nullptr) return error.what();
  const int code = refusal->code().value();
  // EPERM is the kernel's answer to a limit of zero, and EAGAIN that to a cgroup's limit.
  const bool memory = code == ENOMEM || code == EPERM || code == EAGAIN;
  return std::string("it ") + error.what() + "." + (memory ? " " + memory_advice() : "");
}

}  // namespace bps::rdma

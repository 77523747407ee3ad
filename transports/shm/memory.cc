#include "transports/shm/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace bps::shm {
namespace {

struct DescriptorMessage {
  explicit DescriptorMessage(std::string& bytes) : piece{bytes.data(), bytes.size()} {
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  iovec piece;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(3 * sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

Fd create_shared_memory(size_t bytes) {
  Fd memory = Fd::open_or_throw("create shared memory", [] {
    return memfd_create("byteps_like", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  });
  if (ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0 || fchmod(memory.get(), 0600) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    throw_errno("set up shared memory");
  }
  return memory;
}

bool is_shared_memory(const Fd& memory, size_t bytes) {
  struct stat status{};
  // Memory that shrank would kill its reader with SIGBUS.
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  return fstat(memory.get(), &status) == 0 && status.st_size == static_cast<off_t>(bytes) &&
         seals > 0 && (seals & F_SEAL_SHRINK) != 0;
}

bool send_descriptors(const Fd& socket, std::string bytes, const std::vector<int>& descriptors) {
  DescriptorMessage carrier(bytes);
  const size_t size = descriptors.size() * sizeof(int);
  cmsghdr* rights = CMSG_FIRSTHDR(&carrier.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(size);
  std::memcpy(CMSG_DATA(rights), descriptors.data(), size);
  carrier.message.msg_controllen = CMSG_SPACE(size);
  return sendmsg(socket.get(), &carrier.message, MSG_NOSIGNAL) ==
         static_cast<ssize_t>(bytes.size());
}

ssize_t receive_descriptors(const Fd& socket, std::string& bytes, std::vector<Fd>& descriptors) {
  DescriptorMessage carrier(bytes);
  const ssize_t result = recvmsg(socket.get(), &carrier.message, MSG_CMSG_CLOEXEC);
  if (result <= 0) return result;
  const cmsghdr* rights = CMSG_FIRSTHDR(&carrier.message);
  const bool has_rights = rights != nullptr && rights->cmsg_type == SCM_RIGHTS;
  for (size_t at = 0; has_rights && CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
    descriptors.push_back(Fd::open([&] { return number; }));
  }
  if (descriptors.size() < 3 && (carrier.message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    throw_errno("receive shared memory");
  }
  return result;
}

}  // namespace bps::shm

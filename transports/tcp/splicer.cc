#include "transports/tcp/splicer.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace bps::tcp {
namespace {

constexpr int kPipeBytes = 1 << 20;  // The most that an ordinary user may ask for, by default.

}  // namespace

ssize_t send_copy(const Fd& socket, iovec* pieces, size_t count) {
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = count;
  return sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

bool Splicer::open() {
  std::array<int, 2> ends{-1, -1};
  read_end_ =
      Fd::open([&] { return pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) == 0 ? ends[0] : -1; });
  write_end_ = Fd::open([&] { return ends[1]; });
  sink_ = Fd::open([] { return ::open("/dev/null", O_WRONLY | O_CLOEXEC); });
  return read_end_.valid() && sink_.valid() && fcntl(ends[1], F_SETPIPE_SZ, kPipeBytes) >= 0;
}

ssize_t Splicer::send(const Fd& socket, iovec* pieces, size_t count, size_t& attempted) {
  if (!unavailable_ && !read_end_.valid()) unavailable_ = !open();
  if (unavailable_) return send_copy(socket, pieces, count);
  const ssize_t piped = vmsplice(write_end_.get(), pieces, count, SPLICE_F_NONBLOCK);
  if (piped <= 0) {
    // A container's filter may forbid the call for good. EFAULT concerns only this memory.
    unavailable_ = errno != EFAULT;
    return send_copy(socket, pieces, count);
  }
  attempted = static_cast<size_t>(piped);
  const ssize_t sent =
      splice(read_end_.get(), nullptr, socket.get(), nullptr, attempted, SPLICE_F_NONBLOCK);
  const int error = errno;
  // All connections share the pipe, so what this socket did not take is dropped.
  const ssize_t left = piped - (sent > 0 ? sent : 0);
  if (left != 0) {
    unavailable_ = splice(read_end_.get(), nullptr, sink_.get(), nullptr, static_cast<size_t>(left),
                          SPLICE_F_NONBLOCK) != left;
  }
  if (sent < 0 && (error == EINVAL || error == ENOSYS || error == EPERM)) {
    unavailable_ = true;
    return send_copy(socket, pieces, count);
  }
  errno = error;
  return sent;
}

}  // namespace bps::tcp

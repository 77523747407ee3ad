// Sends without copying, by giving the socket references to the pages through a pipe. The memory
// must stay unchanged until the other end has read it. The TCP van's thread owns it.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "transports/system.h"

namespace bps::tcp {

class Splicer {
 public:
  // Works as a non-blocking writev(), and copies where the system or the memory does not allow
  // splicing. It lowers `attempted` if it gave the socket only that many of the bytes. A broken
  // socket raises SIGPIPE, so the thread must block or ignore that signal.
  ssize_t send(const Fd& socket, iovec* pieces, size_t count, size_t& attempted);

 private:
  bool open();

  bool unavailable_ = false;
  Fd read_end_;
  Fd write_end_;
  Fd sink_;
};

ssize_t send_copy(const Fd& socket, iovec* pieces, size_t count);

}  // namespace bps::tcp

// Sends without copying: the socket is given references to the pages, by way of a pipe.
// The memory must stay unchanged until the other end has read it.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "transports/system.h"

namespace bps::tcp {

class Splicer {
 public:
  // As a non-blocking writev. Where the system or the memory does not allow splicing, it copies.
  // It lowers `offered` if it offered the socket only that many of the bytes.
  // A broken socket raises SIGPIPE, so the thread must block or ignore that.
  ssize_t send(const Fd& socket, iovec* pieces, size_t count, size_t& offered);

 private:
  bool open();

  bool unavailable_ = false;
  Fd read_end_;
  Fd write_end_;
  Fd sink_;
};

ssize_t send_copy(const Fd& socket, iovec* pieces, size_t count);

}  // namespace bps::tcp

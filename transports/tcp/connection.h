// Frames messages on one TCP stream.
#pragma once

#include <deque>
#include <vector>

#include "transports/poller.h"
#include "transports/van.h"

namespace bps::tcp {

class Connection;

// What the connections of one van have in common.
struct Shared {
  VanContext context;
  std::vector<std::shared_ptr<Connection>> due;  // Waiting for attend().
  // One read fills the rest of the current payload in place, and then this. So a large message
  // costs one system call and hardly any copy, and many small ones share a call.
  std::array<std::byte, size_t{16} << 10> spill;
};

class Connection final : public Link, Poller::Watcher {
 public:
  Connection(Shared& shared, Fd socket);

  void send(const Label& label, Buffer payload) override;
  void close() override;

  bool closed() const { return !socket_.valid(); }
  void fail(std::string reason);
  // Writes what is queued, or reports a failure. True if it called the receiver.
  bool attend();

 private:
  struct Frame {
    uint32_t magic;
    uint32_t size;
    Label label;
  };
  struct Outgoing {
    Frame frame;
    Buffer payload;
  };

  void on_ready(uint32_t events) override;
  void schedule();
  void write();
  bool read();
  void parse(const std::byte* data, size_t size);
  void begin_payload();
  void deliver_if_whole();

  Shared& shared_;
  Fd socket_;
  bool scheduled_ = false;
  bool blocked_ = false;  // The socket's buffer is full, and the poller says when that ends.
  std::string failure_;

  std::deque<Outgoing> outbox_;
  size_t written_ = 0;  // Of the first message.

  Frame frame_{};
  size_t frame_read_ = 0;
  Buffer payload_;
  size_t payload_read_ = 0;
};

}  // namespace bps::tcp

// Frames messages on one TCP stream.
//
// A large payload is lent to the kernel rather than copied. The other end sends a receipt when it
// has read it, on its next frame if there is one, and only then is the buffer let go.
#pragma once

#include <deque>
#include <vector>

#include "transports/poller.h"
#include "transports/tcp/splicer.h"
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
  Splicer splicer;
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
  enum Magic : uint32_t { kCopied = 0x43535042, kLent = 0x4c535042, kReceipt = 0x52535042 };

  struct Frame {
    uint32_t magic;
    uint32_t size : 20;
    uint32_t receipts : 12;
    Label label;
  };
  struct Outgoing {
    Frame frame;
    Buffer payload;
    Buffer lent_frame;  // A copy of `frame` that stays in one place.
  };

  void on_ready(uint32_t events) override;
  void schedule();
  void enqueue(Magic magic, const Label& label, Buffer payload);
  void write();
  bool write_batch();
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
  std::deque<Outgoing> lent_;
  size_t receipts_owed_ = 0;

  Frame frame_{};
  size_t frame_read_ = 0;
  Buffer payload_;
  size_t payload_read_ = 0;
};

}  // namespace bps::tcp

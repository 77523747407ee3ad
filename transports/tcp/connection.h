// One link of the TCP van, which frames messages on a TCP stream. The van's thread owns it.
//
// No message leaves or is taken until both ends have proved the job's key. From then on the frames
// are encrypted, unless the job has turned that off.
//
// Without encryption, a small payload is copied to the kernel, and a large one is lent: the kernel
// sends it from our pages, which must not change meanwhile. So the other end sends a receipt when
// it has read the payload, on its next frame if it has one, and only then is the buffer released.
#pragma once

#include <deque>
#include <vector>

#include "transports/poller.h"
#include "transports/tcp/lobby.h"
#include "transports/tcp/splicer.h"
#include "transports/tcp/tls.h"
#include "transports/tcp/watchdog.h"
#include "transports/van.h"

namespace bps::tcp {

class Connection;

// What the connections of one van have in common.
struct Shared {
  explicit Shared(const VanContext& given) : context(given), tls(given.security) {}

  VanContext context;
  TlsContext tls;
  Lobby lobby;
  bool has_warned = false;                       // Of a role that was turned away.
  std::vector<std::shared_ptr<Connection>> due;  // Waiting for do_due_work().
  // One read fills the rest of the current payload in place, and then this buffer. So a large
  // message costs one system call and hardly any copy, and many small ones share a call.
  std::array<std::byte, size_t{16} << 10> spill{};
  Splicer splicer;
  // The lent frames of the last connections that were closed. A receiver on this machine reads the
  // lent pages themselves, even after a reset, so no other message may take their place soon.
  std::deque<Buffer> abandoned_frames;
  // The encrypted bytes of all connections pass through these two, so they stay in the cache.
  std::vector<char> arrived;
  std::string leaving;
};

class Connection final : public Link, Poller::Watcher {
 public:
  Connection(Shared& shared, Fd socket, bool connects);

  void send(const Label& label, Buffer payload) override;
  void close() override;

  bool closed() const { return !socket_.valid(); }
  void fail(std::string reason);
  // Writes what is queued, or reports a failure. Returns true if it called the receiver.
  bool do_due_work();
  // Call this every `seconds` while it returns true. The connection fails if it stands still.
  bool check(double seconds);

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
  bool is_inside_record() const { return tls_ != nullptr && tls_->is_inside_record(); }
  void schedule();
  void enqueue(Magic magic, const Label& label, Buffer payload);
  void write();
  bool write_unsent();
  bool write_batch();
  ssize_t write_encrypted(const iovec* pieces, size_t count, size_t& attempted);
  void on_write_error();
  void discard_at_close() const;
  void keep_lent_frames();
  bool read();
  size_t receive(iovec* pieces, size_t count);
  bool read_through_tls();
  void shake_hands(std::string_view& input);
  void decrypt(std::string_view& input);
  void on_tls_error(const std::string& reason);
  void set_low_water_mark();
  void parse(const std::byte* data, size_t size);
  void begin_payload();
  void deliver_if_whole();

  Shared& shared_;
  Fd socket_;
  bool scheduled_ = false;
  bool blocked_ = false;  // The socket's buffer is full, and the poller says when that ends.
  std::string failure_;

  std::string unsent_;        // Bytes from `tls_` that the socket has yet to take.
  std::unique_ptr<Tls> tls_;  // Null after the handshake, if the job does not encrypt.
  Lobby::Ticket ticket_ = 0;
  bool is_proven_ = false;
  bool awaits_first_message_;

  std::deque<Outgoing> outbox_;
  size_t written_ = 0;         // Bytes of the first message in `outbox_`.
  std::deque<Outgoing> lent_;  // Written, and waiting for their receipts.
  size_t receipts_owed_ = 0;

  Watchdog watchdog_;

  // The message that is being read.
  Frame frame_{};
  size_t frame_read_ = 0;
  Buffer payload_;
  size_t payload_read_ = 0;
  int low_water_mark_ = 1;  // The socket counts as readable once it has this many bytes.
};

}  // namespace bps::tcp

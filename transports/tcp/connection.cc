#include "transports/tcp/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "transports/acceptor.h"
#include "transports/log.h"
#include "transports/pool.h"
#include "transports/reasons.h"

namespace bps::tcp {
namespace {

// Below this, a copy costs less than pinning the pages and waiting for the receipt.
constexpr size_t kLendFrom = size_t{96} << 10;
// With less than this to come, waiting for all of it saves too few wake-ups.
constexpr size_t kAwaitWholeFrom = size_t{16} << 10;
constexpr size_t kMaxReceipts = (1 << 12) - 1;
static_assert(kMaxPayload < 1 << 20);
// After this many reads the other links get a turn, and what was read is used while in cache.
constexpr int kReadsPerTurn = 4;
// So many bytes are encrypted or decrypted for each system call.
constexpr size_t kTlsBatchBytes = size_t{128} << 10;

bool try_later() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

// The end that connects has nothing to send while it waits for its first answer, so only the
// kernel's keepalive probes would show it that the connection is lost.
Connection::Connection(Shared& shared, Fd socket, bool connects)
    : shared_(shared),
      socket_(std::move(socket)),
      tls_(std::make_unique<Tls>(shared.tls, connects, unsent_)),
      awaits_first_message_(connects) {
  shared_.context.poller.add(socket_, EPOLLIN, this);
  if (connects) {
    set_option(socket_, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(socket_, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(socket_, IPPROTO_TCP, TCP_KEEPCNT, 2);
    set_option(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  } else {
    ticket_ = shared_.lobby.enter(*this);
  }
}

void Connection::send(const Label& label, Buffer payload) {
  if (closed()) return;
  const bool lends = payload.size() >= kLendFrom && !shared_.context.security.encrypts;
  enqueue(lends ? kLent : kCopied, label, std::move(payload));
  if (!blocked_) schedule();
}

void Connection::enqueue(Magic magic, const Label& label, Buffer payload) {
  const size_t receipts = std::min(receipts_owed_, kMaxReceipts);
  receipts_owed_ -= receipts;
  const Frame frame{magic, static_cast<uint32_t>(payload.size()) & 0xfffff,
                    static_cast<uint32_t>(receipts) & 0xfff, label};
  outbox_.push_back({frame, std::move(payload),
                     magic == kLent ? shared_.context.pool.copy(&frame, sizeof frame) : Buffer()});
}

void Connection::close() {
  if (closed()) return;
  shared_.context.poller.remove(socket_);
  shared_.lobby.leave(ticket_);
  // The owners of the lent pages may change them from now on, so the kernel must not send them.
  if (!lent_.empty() || (written_ != 0 && outbox_.front().frame.magic == kLent)) discard_at_close();
  socket_ = Fd();
  keep_lent_frames();
  outbox_.clear();
  lent_.clear();
  payload_ = Buffer();
  schedule();  // The van releases the connection when it is due, outside the poller's batch.
}

// The payloads need no such care, since the healing layer keeps them until they have arrived.
void Connection::keep_lent_frames() {
  constexpr size_t kMostKept = 4096;
  std::deque<Buffer>& kept = shared_.abandoned_frames;
  for (Outgoing& message : lent_) kept.push_back(std::move(message.lent_frame));
  if (written_ != 0) kept.push_back(std::move(outbox_.front().lent_frame));
  while (kept.size() > kMostKept) kept.pop_front();
}

// The other end then sees a reset.
void Connection::discard_at_close() const {
  const linger discard{1, 0};
  setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &discard, sizeof discard);
}

void Connection::fail(std::string reason) {
  if (failure_.empty()) failure_ = std::move(reason);
  schedule();
}

void Connection::schedule() {
  if (std::exchange(scheduled_, true)) return;
  shared_.due.push_back(std::static_pointer_cast<Connection>(shared_from_this()));
}

bool Connection::do_due_work() {
  scheduled_ = false;
  if (closed()) return false;
  if (failure_.empty()) write();
  if (failure_.empty() || closed()) return false;
  if (is_proven_) discard_at_close();  // An orderly end would say that the link is closed.
  close();
  shared_.context.receiver.on_closed(*this, failure_);
  return true;
}

bool Connection::check(double seconds) {
  if (closed()) return false;
  const bool goes_on = watchdog_.check(socket_, is_inside_record(), seconds);
  if (watchdog_.has_timed_out()) fail(describe_errno(ETIMEDOUT));
  return goes_on;
}

void Connection::on_ready(uint32_t events) {
  if ((events & EPOLLOUT) != 0) schedule();
  if (events == EPOLLOUT) return;
  for (int i = 0; i < kReadsPerTurn && read(); ++i) {
  }
  set_low_water_mark();
  // Being scheduled makes the van start its checks.
  if (is_inside_record() && watchdog_.note_partial_record()) schedule();
}

// A payload is of no use until it is whole, so the thread sleeps through the packets before its
// last.
void Connection::set_low_water_mark() {
  if (closed()) return;
  size_t missing = payload_.size() - payload_read_;
  if (tls_ != nullptr) missing -= std::min(missing, Tls::kRecordBytes);  // It may have that much.
  int mark = 1;
  if (missing >= kAwaitWholeFrom) {
    // The peer can never reach a mark that the receive window has no room for.
    int buffer = 0;
    socklen_t length = sizeof buffer;
    getsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUF, &buffer, &length);
    mark = std::clamp(buffer / 4, 1, static_cast<int>(missing));
  }
  if (std::exchange(low_water_mark_, mark) == mark) return;
  set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, mark);
}

void Connection::write() {
  while (receipts_owed_ != 0) enqueue(kReceipt, {}, {});
  while (write_unsent() && is_proven_ && !outbox_.empty() && write_batch()) {
  }
  const bool full = !unsent_.empty() || (is_proven_ && !outbox_.empty());
  if (!closed() && std::exchange(blocked_, full) != full) {
    shared_.context.poller.change(socket_, full ? EPOLLIN | EPOLLOUT : EPOLLIN, this);
  }
}

// Returns true if nothing is left.
bool Connection::write_unsent() {
  if (unsent_.empty()) return true;
  const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent < 0) {
    on_write_error();
    return false;
  }
  watchdog_.note_written(static_cast<size_t>(sent));
  unsent_.erase(0, static_cast<size_t>(sent));
  if (unsent_.empty()) unsent_.shrink_to_fit();
  return unsent_.empty();
}

// Works as Splicer::send() does. What is encrypted counts as written, even if it has to wait.
ssize_t Connection::write_encrypted(const iovec* pieces, size_t count, size_t& attempted) {
  std::string& leaving = shared_.leaving;
  leaving.clear();
  attempted = tls_->encrypt(pieces, count, kTlsBatchBytes, leaving);
  const ssize_t result = ::send(socket_.get(), leaving.data(), leaving.size(), MSG_NOSIGNAL);
  if (result < 0 && !try_later()) return result;
  const auto sent = static_cast<size_t>(std::max<ssize_t>(result, 0));
  watchdog_.note_written(sent);
  unsent_.assign(leaving, sent);
  return static_cast<ssize_t>(attempted);
}

void Connection::on_write_error() {
  if (try_later()) return;
  const std::string reason = describe_errno(errno);
  while (read()) {  // The peer's last message may say why it left.
  }
  if (failure_.empty() || failure_ == kHungUp) failure_ = reason;
}

// Writes the first messages, either all lent or all copied. Returns true if the socket may take
// more.
bool Connection::write_batch() {
  const bool lend = outbox_.front().frame.magic == kLent;
  std::array<iovec, 256> pieces;
  size_t count = 0;
  size_t attempted = 0;
  size_t skip = written_;
  const auto add = [&](void* data, size_t size) {
    const size_t skipped = std::min(skip, size);
    skip -= skipped;
    if (skipped == size) return;
    pieces[count++] = {static_cast<std::byte*>(data) + skipped, size - skipped};
    attempted += size - skipped;
  };
  for (Outgoing& message : outbox_) {
    if ((message.frame.magic == kLent) != lend || count + 2 > pieces.size()) break;
    add(lend ? static_cast<void*>(message.lent_frame.data()) : &message.frame, sizeof(Frame));
    add(message.payload.data(), message.payload.size());
  }
  const ssize_t result = tls_ != nullptr ? write_encrypted(pieces.data(), count, attempted)
                         : lend ? shared_.splicer.send(socket_, pieces.data(), count, attempted)
                                : send_copy(socket_, pieces.data(), count);
  if (result < 0) {
    on_write_error();
    return false;
  }
  written_ += static_cast<size_t>(result);
  if (tls_ == nullptr) watchdog_.note_written(static_cast<size_t>(result));
  while (!outbox_.empty() && written_ >= sizeof(Frame) + outbox_.front().frame.size) {
    written_ -= sizeof(Frame) + outbox_.front().frame.size;
    if (lend) lent_.push_back(std::move(outbox_.front()));
    outbox_.pop_front();
  }
  return static_cast<size_t>(result) == attempted && unsent_.empty();
}

// Returns the number of bytes, which is 0 if there are none or the connection has failed.
size_t Connection::receive(iovec* pieces, size_t count) {
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = count;
  const ssize_t result = recvmsg(socket_.get(), &message, 0);
  if (result == 0) fail(kHungUp);
  if (result < 0 && !try_later()) fail(describe_errno(errno));
  return static_cast<size_t>(std::max<ssize_t>(result, 0));
}

// Returns true if there may be more to read.
bool Connection::read() {
  if (closed() || !failure_.empty()) return false;
  if (tls_ != nullptr) return read_through_tls();
  const size_t missing = payload_.size() - payload_read_;
  std::array<iovec, 2> pieces{
      {{payload_.data() + payload_read_, missing}, {shared_.spill.data(), shared_.spill.size()}}};
  const size_t received = receive(pieces.data(), pieces.size());
  const size_t in_place = std::min(received, missing);
  payload_read_ += in_place;
  deliver_if_whole();
  parse(shared_.spill.data(), received - in_place);
  return received == missing + shared_.spill.size();
}

bool Connection::read_through_tls() {
  std::vector<char>& arrived = shared_.arrived;
  arrived.resize(kTlsBatchBytes);
  iovec piece{arrived.data(), arrived.size()};
  const size_t received = receive(&piece, 1);
  watchdog_.note_read(received);
  std::string_view input(arrived.data(), received);
  try {
    if (!is_proven_ && received != 0) shake_hands(input);
    if (is_proven_ && tls_ != nullptr) decrypt(input);
    if (tls_ == nullptr) parse(reinterpret_cast<const std::byte*>(input.data()), input.size());
  } catch (const TlsError& error) {
    on_tls_error(error.what());
  }
  return received == arrived.size();
}

void Connection::shake_hands(std::string_view& input) {
  is_proven_ = tls_->shake_hands(input, unsent_);
  if (tls_->is_greeted()) shared_.lobby.note_greeting(ticket_);
  schedule();
  if (!is_proven_) return;
  shared_.lobby.leave(ticket_);
  if (!shared_.context.security.encrypts) tls_.reset();
}

void Connection::decrypt(std::string_view& input) {
  for (size_t size = 1; size != 0 && !closed() && failure_.empty();) {
    if (const size_t missing = payload_.size() - payload_read_; missing != 0) {
      size = tls_->decrypt(input, payload_.data() + payload_read_, missing);
      payload_read_ += size;
      deliver_if_whole();
    } else {
      size = tls_->decrypt(input, shared_.spill.data(), shared_.spill.size());
      parse(shared_.spill.data(), size);
    }
  }
}

// The other end learns the reason from what the handshake has left to send.
void Connection::on_tls_error(const std::string& reason) {
  fail(reason);
  if (is_proven_) return;
  write_unsent();
  const char* advice = advice_for(reason);
  if (ticket_ == 0 || advice == nullptr || std::exchange(shared_.has_warned, true)) return;
  log(Level::kWarning, "A role was turned away, since " + reason + ". " + advice);
}

void Connection::parse(const std::byte* data, size_t size) {
  const auto fill = [&](std::byte* target, size_t& filled, size_t wanted) {
    const size_t taken = std::min(size, wanted - filled);
    std::memcpy(target + filled, data, taken);
    filled += taken;
    data += taken;
    size -= taken;
  };
  while (size != 0 && !closed() && failure_.empty()) {
    if (frame_read_ < sizeof(Frame)) {
      fill(reinterpret_cast<std::byte*>(&frame_), frame_read_, sizeof(Frame));
      if (frame_read_ == sizeof(Frame)) begin_payload();
    } else {
      fill(payload_.data(), payload_read_, payload_.size());
    }
    deliver_if_whole();
  }
}

void Connection::begin_payload() {
  const bool known = frame_.magic == kCopied || frame_.magic == kLent || frame_.magic == kReceipt;
  if (!known || frame_.size > kMaxPayload || frame_.receipts > lent_.size()) {
    frame_read_ = 0;
    fail(kOtherProtocol);
    return;
  }
  lent_.erase(lent_.begin(), lent_.begin() + frame_.receipts);
  if (frame_.magic == kReceipt) {
    frame_read_ = 0;
  } else if (frame_.size != 0) {
    Buffer wanted = shared_.context.receiver.destination(*this, frame_.label, frame_.size);
    if (closed()) return;
    payload_ = wanted.empty() ? shared_.context.pool.take(frame_.size) : std::move(wanted);
  }
}

void Connection::deliver_if_whole() {
  if (closed() || frame_read_ < sizeof(Frame) || payload_read_ < frame_.size) return;
  frame_read_ = payload_read_ = 0;
  if (std::exchange(awaits_first_message_, false)) set_option(socket_, SOL_SOCKET, SO_KEEPALIVE, 0);
  if (frame_.magic == kLent) {
    ++receipts_owed_;
    if (!blocked_) schedule();
  }
  shared_.context.receiver.on_message(*this, frame_.label, std::exchange(payload_, Buffer()));
}

}  // namespace bps::tcp

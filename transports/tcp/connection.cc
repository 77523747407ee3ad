#include "transports/tcp/connection.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "transports/pool.h"

namespace bps::tcp {
namespace {

constexpr uint32_t kMagic = 0x4c535042;  // "BPSL"
// After this many reads the other links get a turn, and what was read is used while in cache.
constexpr int kReadsPerTurn = 4;

bool try_later() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Connection::Connection(Shared& shared, Fd socket) : shared_(shared), socket_(std::move(socket)) {
  shared_.context.poller.add(socket_, EPOLLIN, this);
}

void Connection::send(const Label& label, Buffer payload) {
  if (closed()) return;
  outbox_.push_back({{kMagic, static_cast<uint32_t>(payload.size()), label}, std::move(payload)});
  if (!blocked_) schedule();
}

void Connection::close() {
  if (closed()) return;
  shared_.context.poller.remove(socket_);
  socket_ = Fd();
  outbox_.clear();
  payload_ = Buffer();
  schedule();  // The van lets go of the connection there, outside the poller's batch.
}

void Connection::fail(std::string reason) {
  if (failure_.empty()) failure_ = std::move(reason);
  schedule();
}

void Connection::schedule() {
  if (std::exchange(scheduled_, true)) return;
  shared_.due.push_back(std::static_pointer_cast<Connection>(shared_from_this()));
}

bool Connection::attend() {
  scheduled_ = false;
  if (closed()) return false;
  if (failure_.empty()) write();
  if (failure_.empty()) return false;
  close();
  shared_.context.receiver.on_closed(*this, failure_);
  return true;
}

void Connection::on_ready(uint32_t events) {
  if ((events & EPOLLOUT) != 0) schedule();
  if (events == EPOLLOUT) return;
  for (int i = 0; i < kReadsPerTurn && read(); ++i) {
  }
}

void Connection::write() {
  bool full = false;
  while (!outbox_.empty() && !full) {
    std::array<iovec, 256> pieces;
    size_t count = 0;
    size_t total = 0;
    size_t skip = written_;
    const auto add = [&](void* data, size_t size) {
      const size_t skipped = std::min(skip, size);
      skip -= skipped;
      if (skipped == size) return;
      pieces[count++] = {static_cast<std::byte*>(data) + skipped, size - skipped};
      total += size - skipped;
    };
    for (auto it = outbox_.begin(); it != outbox_.end() && count + 2 <= pieces.size(); ++it) {
      add(&it->frame, sizeof(Frame));
      add(it->payload.data(), it->payload.size());
    }
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = count;
    const ssize_t result = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (result < 0 && !try_later()) {
      const std::string reason = describe_errno(errno);
      while (read()) {  // The peer's last words may say why it left.
      }
      failure_ = reason;
      return;
    }
    const size_t sent = result < 0 ? 0 : static_cast<size_t>(result);
    full = sent < total;
    written_ += sent;
    while (!outbox_.empty() && written_ >= sizeof(Frame) + outbox_.front().frame.size) {
      written_ -= sizeof(Frame) + outbox_.front().frame.size;
      outbox_.pop_front();
    }
  }
  if (std::exchange(blocked_, full) != full) {
    shared_.context.poller.change(socket_, full ? EPOLLIN | EPOLLOUT : EPOLLIN, this);
  }
}

// True if there may be more to read.
bool Connection::read() {
  if (closed() || !failure_.empty()) return false;
  const size_t missing = payload_.size() - payload_read_;
  std::array<iovec, 2> pieces{
      {{payload_.data() + payload_read_, missing}, {shared_.spill.data(), shared_.spill.size()}}};
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  const ssize_t result = recvmsg(socket_.get(), &message, 0);
  if (result <= 0) {
    if (result == 0) {
      fail("the connection was closed");
    } else if (!try_later()) {
      fail(describe_errno(errno));
    }
    return false;
  }
  const auto received = static_cast<size_t>(result);
  const size_t in_place = std::min(received, missing);
  payload_read_ += in_place;
  deliver_if_whole();
  parse(shared_.spill.data(), received - in_place);
  return received == missing + shared_.spill.size();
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
  if (frame_.magic != kMagic || frame_.size > kMaxPayload) {
    frame_read_ = 0;
    fail("the other end does not speak this protocol");
  } else if (frame_.size != 0) {
    Buffer wanted = shared_.context.receiver.destination(*this, frame_.label, frame_.size);
    if (closed()) return;
    payload_ = wanted.empty() ? shared_.context.pool.take(frame_.size) : std::move(wanted);
  }
}

void Connection::deliver_if_whole() {
  if (closed() || frame_read_ < sizeof(Frame) || payload_read_ < frame_.size) return;
  frame_read_ = payload_read_ = 0;
  shared_.context.receiver.on_message(*this, frame_.label, std::exchange(payload_, Buffer()));
}

}  // namespace bps::tcp

#include "transports/shm/connection.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "transports/reasons.h"

namespace bps::shm {
namespace {

// Copying this much takes longer than a wake-up, so the reader is woken at once.
constexpr size_t kWakeAtOnce = size_t{32} << 10;
constexpr int kReadsPerTurn = 8;

constexpr size_t kMaxKeyBytes = 64;

std::string padded(std::string key) {
  key.resize(kMaxKeyBytes);
  return key;
}

}  // namespace

Connection::Connection(const VanContext& context, Fd socket, const std::shared_ptr<Board>& board)
    : context_(context), socket_(std::move(socket)), board_(board) {
  context_.poller.add(socket_, EPOLLIN, this);
}

bool Connection::peer_is_our_user() {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  if (peer.uid != geteuid()) fail("the other end belongs to another user");
  return failure_.empty();
}

void Connection::send_memory() {
  if (!peer_is_our_user()) return;
  const Fd memory = Segment::create_memory();
  Fd ours = make_doorbell();
  Fd theirs = make_doorbell();
  if (!send_descriptors(socket_, padded(context_.security.key),
                        {memory.get(), ours.get(), theirs.get()})) {
    fail(describe_errno(errno));
    return;
  }
  attach(memory, 0, std::move(ours), std::move(theirs));
}

void Connection::receive_memory() {
  std::string key = padded("");
  std::vector<Fd> given;  // The memory, the peer's doorbell, and this end's.
  if (receive_descriptors(socket_, key, given) < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (given.size() != 3 || !Segment::is_memory(given[0])) {
    fail(kOtherProtocol);
    return;
  }
  if (key != padded(context_.security.key)) {
    ::send(socket_.get(), "", 1, MSG_NOSIGNAL);
    close();  // The receiver has never heard of this link.
    return;
  }
  attach(given[0], 1, std::move(given[2]), std::move(given[1]));
}

void Connection::attach(const Fd& memory, size_t side, Fd doorbell, Fd peer_doorbell) {
  segment_ = std::make_shared<Segment>(memory, side, std::move(peer_doorbell));
  doorbell_ = std::move(doorbell);
  context_.poller.add_doorbell(doorbell_);
}

void Connection::on_ready(uint32_t /*events*/) {
  if (closed() || !failure_.empty()) return;
  if (segment_ == nullptr) return receive_memory();
  read_socket();
}

// After the memory, one byte may come. It brings the peer's board, or else is a refusal.
void Connection::read_socket() {
  std::string byte(1, '\0');
  std::vector<Fd> given;
  const ssize_t result = receive_descriptors(socket_, byte, given);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (given.empty()) return fail(result == 1 ? kOtherKey : kHungUp);
  if (!is_shared_memory(given[0], Board::kBytes)) return fail(kOtherProtocol);
  segment_->map_board(given[0]);
}

bool Connection::write(const Label& label, const Buffer& payload) {
  const std::optional<uint32_t> slot = board_ ? board_->slot_of(payload) : std::nullopt;
  if (slot && !has_sent_board_) {
    has_sent_board_ = send_descriptors(socket_, std::string(1, '\0'), {board_->memory().get()});
  }
  return segment_->write(label, payload, has_sent_board_ ? slot : std::nullopt);
}

void Connection::send(const Label& label, Buffer payload) {
  if (segment_ == nullptr) return;
  if (!backlog_.empty() || !write(label, payload)) {
    backlog_.push_back({label, std::move(payload)});
    return;
  }
  unannounced_ = true;
  if (payload.size() >= kWakeAtOnce) announce();
}

void Connection::announce() {
  if (context_.poller.holds_back_rings()) return;
  if (std::exchange(unannounced_, false)) segment_->wake_reader();
}

void Connection::close() {
  if (closed()) return;
  if (has_sent_board_) board_->give_up(board_slots_being_read());
  context_.poller.remove(socket_);
  // The peer holds the doorbell too, so closing ours would leave it in the poller.
  if (doorbell_.valid()) context_.poller.remove(doorbell_);
  socket_ = Fd();
  doorbell_ = Fd();
  segment_.reset();
  backlog_.clear();
}

void Connection::fail(std::string reason) {
  if (failure_.empty()) failure_ = std::move(reason);
}

bool Connection::receive() {
  int count = 0;
  for (; count < kReadsPerTurn && segment_ != nullptr && segment_->readable(); ++count) {
    Label label;
    Buffer payload;
    if (segment_->needs_board()) read_socket();  // The board was sent before this message.
    if (!segment_->read(context_.pool, label, payload)) {
      fail(kOtherProtocol);
      return false;
    }
    context_.receiver.on_message(*this, label, std::move(payload));
  }
  if (count != 0 && segment_ != nullptr) segment_->wake_writer();
  return count != 0;
}

bool Connection::progress() {
  if (closed()) return false;
  if (segment_ != nullptr && std::exchange(armed_, false)) segment_->disarm();
  const bool received = receive();
  if (segment_ != nullptr) {
    while (!backlog_.empty() && write(backlog_.front().label, backlog_.front().payload)) {
      backlog_.pop_front();
      unannounced_ = true;
    }
    announce();
  }
  if (received || failure_.empty()) return received;
  close();
  context_.receiver.on_closed(*this, failure_);
  return true;
}

bool Connection::arm() {
  if (closed() || !failure_.empty() || unannounced_) return false;
  if (segment_ == nullptr) return true;
  armed_ = true;
  return segment_->arm(backlog_.empty() ? nullptr : &backlog_.front().payload);
}

}  // namespace bps::shm

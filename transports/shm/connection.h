// One link of the shared-memory van. Its Unix socket hands over the memory, and later each end's
// board. Otherwise it serves only to notice that the peer has gone. The van's thread owns it.
//
// The job's key goes along with the memory, so that two jobs of one user never mix. It needs no
// hiding, since only that user's processes can be at the other end.
#pragma once

#include <deque>

#include "transports/poller.h"
#include "transports/shm/segment.h"
#include "transports/van.h"

namespace bps::shm {

class Connection final : public Link, Poller::Watcher {
 public:
  // `board` is the van's, and null until that needs one.
  Connection(const VanContext& context, Fd socket, const std::shared_ptr<Board>& board);

  void send(const Label& label, Buffer payload) override;
  void close() override;

  bool peer_is_our_user();  // If not, the connection fails.
  void send_memory();       // The connecting side's part of the set-up.
  bool closed() const { return !socket_.valid(); }
  void fail(std::string reason);
  SlotSet board_slots_being_read() const {
    return segment_ ? segment_->board_slots_being_read() : 0;
  }
  bool progress();
  bool arm();

 private:
  void on_ready(uint32_t events) override;
  void receive_memory();
  void attach(const Fd& memory, size_t side, Fd doorbell, Fd peer_doorbell);
  void read_socket();
  bool write(const Label& label, const Buffer& payload);
  bool receive();
  void announce();

  VanContext context_;
  Fd socket_;
  const std::shared_ptr<Board>& board_;
  bool has_sent_board_ = false;
  Fd doorbell_;
  std::shared_ptr<Segment> segment_;
  std::deque<Unsent> backlog_;
  bool armed_ = false;
  bool unannounced_ = false;  // Messages were written since the reader was last woken.
  std::string failure_;
};

}  // namespace bps::shm

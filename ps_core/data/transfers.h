// A rank's side of planned operations: sends their chunks by priority within the window, sums its
// host's pieces for the stripes that it owns, and puts results into the caller's tensor.
//
// Credit returns with a chunk's result. That cannot deadlock, because an operation has a plan only
// once every rank has submitted it, all ranks put plans in the same order, and the first in that
// order may always have one chunk in flight.
#pragma once

#include <map>

#include "ps_core/data/balancer.h"
#include "ps_core/data/collector.h"
#include "ps_core/data/layout.h"
#include "ps_core/data/post.h"
#include "ps_core/data/tensor_lease.h"

namespace bps {

class Transfers {
 public:
  Transfers(Post& post, Pacer& pacer, Balancer& balancer)
      : post_(post), pacer_(pacer), balancer_(balancer), parts_(post.site.size()) {}

  void start(std::shared_ptr<Operation> operation, const Plan& plan);
  void pump();  // Sends what the window allows.

  Buffer output_for(const Header& header) const;  // Empty unless that chunk is in flight.
  void on_part(uint32_t from, const Header& header, Buffer payload);
  void on_result(const Header& header, const Buffer& payload);

 private:
  using Order = std::tuple<int64_t, uint64_t, uint64_t>;  // The smallest goes first.

  struct Transfer {
    Order order;
    Header header;
    TensorLease tensors;
    Layout layout;
    size_t next = 0;  // The first of this lane's chunks that is unsent.
    size_t in_flight = 0;
    size_t charged = 0;       // Bytes that count against the window,
    size_t charged_from = 0;  // which are those of chunks from this one on.
    double last_sent = 0;
  };

  struct Flight {
    Transfer* transfer;
    Chunk chunk;
    double sent_at;
  };

  void skip_others_chunks(Transfer& transfer) const;
  void send_next(Transfer& transfer, double time);
  ChunkMap<Flight>::iterator find(const Header& header);
  void share_result(const Header& header, const Flight& flight, const Buffer& result);
  void settle(const Header& header, const Flight& flight);
  void write_off_behind(const Flight& flight);
  void retire_if_done(Transfer& transfer);

  Post& post_;
  Pacer& pacer_;
  Balancer& balancer_;
  Collector<Buffer> parts_;

  std::map<Order, Transfer> transfers_;
  std::map<Order, Transfer*> unsent_;
  std::map<Order, Transfer*> charged_transfers_;
  ChunkMap<Flight> flights_;
  size_t charged_ = 0;
  double clock_ = 0;  // The last delivery, or the end of the last idle time.
};

}  // namespace bps

// A rank's side of planned operations: sends their chunks by priority within the window, and puts
// results into the caller's tensor.
//
// Credit returns with a chunk's result. That cannot deadlock, because an operation has a plan only
// once every rank has submitted it, all ranks put plans in the same order, and the first in that
// order may always have one chunk in flight.
#pragma once

#include <map>

#include "ps_core/data/balancer.h"
#include "ps_core/data/itinerary.h"
#include "ps_core/data/post.h"
#include "ps_core/data/tensor_lease.h"

namespace bps {

class Transfers {
 public:
  Transfers(Post& post, Pacer& pacer, Balancer& balancer)
      : post_(post), pacer_(pacer), balancer_(balancer) {}

  void start(const std::shared_ptr<Operation>& operation, const Plan& plan);
  void pump();  // Sends what the window allows.

  // Where that chunk's result can land as it is. Empty unless this rank waits for it.
  Buffer output_for(const Header& header) const;
  void on_result(const Header& header, const Buffer& payload);

 private:
  using Order = std::tuple<int64_t, uint64_t, uint64_t>;  // The smallest goes first.

  struct Transfer {
    Order order;
    TensorLease tensors;
    Itinerary itinerary;
    bool loads_all_links;  // It is a sum over the whole job, so it shows which spares are slow.
    bool without_spares;
    size_t sent = 0;  // Chunks.
    size_t in_flight = 0;
    size_t charged = 0;       // Bytes that count against the window,
    size_t charged_from = 0;  // which are those of the chunks sent after so many.
    double last_sent = 0;
    double density = 1;  // The share of its latest chunks' bytes that crossed the link.
  };

  struct Flight {
    Transfer* transfer;
    Leg leg;
    size_t number;
    double sent_at;
  };

  static bool is_supplied(const Transfer& transfer);
  void send_next(Transfer& transfer, double time);
  Buffer piece_for(const Transfer& transfer, const Leg& leg);
  void settle(const Flight& flight);
  void measure(const Header& header, const Flight& flight, size_t received);
  void write_off_behind(const Flight& flight);
  void retire_if_done(Transfer& transfer);

  Post& post_;
  Pacer& pacer_;
  Balancer& balancer_;

  std::map<Order, Transfer> transfers_;
  std::map<Order, Transfer*> unsent_;
  std::map<Order, Transfer*> charged_transfers_;
  ChunkMap<Flight> flights_;
  size_t charged_ = 0;
  bool window_full_ = false;
  double clock_ = 0;  // The last delivery, or the end of the last idle time.
};

}  // namespace bps

// Transfers are a rank's side of planned operations. This class sends their chunks in the order of
// priority while the window has room, and writes the results into the caller's tensors.
//
// A chunk is *charged* to the window when it is sent, and until its result arrives. That cannot
// deadlock, for three reasons:
//
// 1. An operation has a plan only once every rank has submitted it.
// 2. All ranks put the plans into the same order.
// 3. The first plan in that order may always have one chunk in flight, even if the window is full.
//
// Each I/O thread owns one Transfers object, for the chunks of its own stripes.
#pragma once

#include <map>

#include "ps_core/endpoint/context.h"
#include "ps_core/ops/tensor_lease.h"
#include "ps_core/schedule/balancer.h"
#include "ps_core/schedule/chunk_schedule.h"

namespace bps {

class Transfers {
 public:
  Transfers(EndpointContext& context, Pacer& pacer, Balancer& balancer)
      : context_(context), pacer_(pacer), balancer_(balancer) {}

  // Adds an operation. Its chunks leave in later calls of pump().
  void start(const std::shared_ptr<Operation>& operation, const Plan& plan);
  // Sends as many chunks as the window allows.
  void pump();

  // The part of the caller's tensor in which a chunk's result can land directly. Empty if this rank
  // does not wait for the result, or if the result has to be converted first.
  Buffer output_for(const Header& header) const;
  void on_result(const Header& header, const Buffer& payload);

 private:
  // The smallest goes first: the highest priority, then the earliest submission.
  struct Order {
    explicit Order(const Plan& plan) : key(~plan.priority, plan.sequence, plan.id) {}
    bool operator<(const Order& other) const { return key < other.key; }
    std::tuple<int64_t, uint64_t, uint64_t> key;
  };

  struct Transfer {
    Order order;
    TensorLease tensors;
    ChunkSchedule schedule;
    bool loads_all_links;         // It is a plain sum over the whole job, so it shows slow spares.
    std::vector<uint8_t> speeds;  // As in its plan.
    size_t chunks_sent = 0;
    size_t chunks_in_flight = 0;
    size_t charged_bytes = 0;  // What its chunks take of the window.
    size_t first_charged = 0;  // Chunks with a lower number are no longer charged.
    double last_sent_at = 0;
    double density = 1;  // The fraction of its latest chunks' bytes outside runs of zeros.
  };

  struct SentChunk {
    Transfer* transfer;
    ScheduledChunk chunk;
    size_t dense_cost;  // What the chunk would cost without runs of zeros.
    size_t number;      // How many chunks of the transfer were sent before it.
    double sent_at;
  };

  static bool is_next_chunk_supplied(const Transfer& transfer);
  void send_next(Transfer& transfer, double time);
  Buffer piece_for(const Transfer& transfer, const ScheduledChunk& chunk);
  void release_window(const SentChunk& sent);
  void release_overtaken(const SentChunk& sent);
  // Reports the delivery to the pacer and the balancer.
  void measure(HostResult result, const SentChunk& sent, size_t received_bytes);
  void retire_if_done(Transfer& transfer);

  EndpointContext& context_;
  Pacer& pacer_;
  Balancer& balancer_;

  std::map<Order, Transfer> transfers_;
  std::map<Order, Transfer*> unsent_;   // Those that have chunks left to send.
  std::map<Order, Transfer*> charged_;  // Those that take some of the window.
  ChunkMap<SentChunk> in_flight_;
  size_t charged_bytes_ = 0;
  bool window_full_ = false;
  uint8_t size_on_link_ = HostResult::kFullDensity;  // Of the last result from another site.
  double last_event_at_ = 0;  // The last delivery, or the end of the last idle time.
};

}  // namespace bps

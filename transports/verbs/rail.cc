#include "transports/verbs/rail.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>

#include "transports/erase_where.h"
#include "transports/verbs/queue_pair.h"

namespace bps::verbs {
namespace {

constexpr int kCompletions = 8191;  // Drivers add one, and round up to a power of two.
constexpr int kReceives = 2047;
constexpr size_t kBatch = 32;
// A card says within microseconds that a closed pair is at rest. Soft-RoCE never says so. These are
// the longest waits before its memory is used again, and before it is destroyed.
constexpr int kRestMilliseconds = 2;
constexpr std::chrono::seconds kLongestStop{1};

}  // namespace

Rail::Rail(std::shared_ptr<Device> device) : device_(std::move(device)) {
  const int entries = std::min(kCompletions, device_->limits.max_cqe);
  const int receives = std::min({kReceives, device_->limits.max_srq_wr, entries / 2});
  // A write takes two entries. The rest is for the last completions of pairs that are gone.
  send_room_ = static_cast<size_t>(entries / 8);
  max_receives = static_cast<size_t>(receives);

  ibv_context* const context = device_->context.get();
  const std::string& name = device_->name;
  channel_.reset(check(ibv_create_comp_channel(context), "create a channel on " + name));
  for (const int descriptor : wake_descriptors()) {
    check(fcntl(descriptor, F_SETFL, O_NONBLOCK), "set up the channels of " + name);
  }
  // Each queue's interrupts go to the next core.
  static std::atomic<unsigned> next_vector{static_cast<unsigned>(getpid())};
  const auto vectors = static_cast<unsigned>(std::max(context->num_comp_vectors, 1));
  completions_.reset(
      check(ibv_create_cq(context, entries, nullptr, channel_.get(),
                          static_cast<int>(next_vector++ % vectors)),
            "create a queue of " + std::to_string(entries) + " completions on " + name));
  ibv_srq_init_attr wanted{nullptr, {static_cast<uint32_t>(receives), 1, 0}};
  receive_queue_.reset(check(ibv_create_srq(device_->domain.get(), &wanted),
                             "create a shared receive queue on " + name));
}

std::unique_ptr<rdma::Region> Rail::register_memory(const Slab& slab, bool peers_write) {
  // Only a completion says that bytes have arrived or left, so their order does not matter.
  const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING |
                          (peers_write ? IBV_ACCESS_REMOTE_WRITE : 0);
  auto registration = std::make_unique<Registration>();
  registration->device = device_;
  ibv_mr* const region = ibv_reg_mr(device_->domain.get(), slab.base, slab.size, access);
  registration->region.reset(check(region, "register memory"));
  registration->key = region->rkey;
  return registration;
}

// A card serves its queue pairs in turn.
std::unique_ptr<rdma::Path> Rail::make_path(uint64_t owner, bool /*for_packets*/) {
  return std::make_unique<QueuePair>(*this, owner);
}

void Rail::add_receive(Buffer buffer, const rdma::Region& region) {
  unposted_.push_back(static_cast<uint32_t>(receives_.size()));
  const ibv_sge piece = piece_of(buffer, region);
  receives_.push_back({std::move(buffer), piece});
}

void Rail::post_receives() {
  while (!unposted_.empty()) {
    std::array<ibv_recv_wr, kBatch> requests;
    ibv_recv_wr* first = nullptr;
    for (size_t i = 0; i < kBatch && !unposted_.empty(); ++i, unposted_.pop_back()) {
      requests[i] = {unposted_.back(), first, &receives_[unposted_.back()].piece, 1};
      first = &requests[i];
    }
    ibv_recv_wr* refused = nullptr;
    const int error = ibv_post_srq_recv(receive_queue_.get(), first, &refused);
    if (error != 0) check(error, "post receives on " + info.name);
  }
}

void Rail::flush() {
  post_receives();
  erase_where(waiting_, [](QueuePair* pair) { return pair->post_queued(); });
}

bool Rail::poll(Events& events) {
  const bool has_failed = !failed_paths_.empty();
  for (const auto& [owner, reason] : std::exchange(failed_paths_, {})) {
    events.on_path_failed(owner, reason);
  }
  for (const std::string& warning : std::exchange(troubles_, {})) events.on_trouble(warning);
  std::array<ibv_wc, kBatch> batch;
  const int count = ibv_poll_cq(completions_.get(), batch.size(), batch.data());
  if (count < 0) throw std::runtime_error("the completion queue of " + info.name + " has failed");
  for (size_t i = 0; i < static_cast<size_t>(count); ++i) complete(batch[i], events);
  counts.completions += static_cast<uint64_t>(count);
  if (count == 0 && !stopped_.empty()) destroy_stopped_pairs();
  return count != 0 || has_failed;
}

// The memory that the pair could reach is given back right after this.
void Rail::stop(Owned<ibv_qp, ibv_destroy_qp> pair) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  if (ibv_modify_qp(pair.get(), &attributes, IBV_QP_STATE) != 0) return;
  const auto latest = std::chrono::steady_clock::now() + kLongestStop;
  stopped_.push_back({std::move(pair), latest});
  pollfd events{device_->context->async_fd, POLLIN, 0};
  while (stopped_.back().done_at == latest && ::poll(&events, 1, kRestMilliseconds) == 1 &&
         events.revents == POLLIN) {
    read_events();
  }
}

void Rail::destroy_stopped_pairs() {
  const auto is_done = [now = std::chrono::steady_clock::now()](const StoppedPair& stopped) {
    return now >= stopped.done_at;
  };
  erase_where(stopped_, is_done);
}

// Of a failed completion, only the id and the status mean anything.
void Rail::complete(const ibv_wc& completion, Events& events) {
  const auto low = static_cast<uint32_t>(completion.wr_id);
  const bool failed = completion.status != IBV_WC_SUCCESS;
  if (const auto high = static_cast<uint32_t>(completion.wr_id >> 32); high != 0) {
    const auto pair = pairs_.find(high);
    if (pair == pairs_.end()) return;
    pair->second->completed_through(low);
    if (failed) events.on_path_failed(pair->second->owner(), ibv_wc_status_str(completion.status));
    return;
  }
  unposted_.push_back(low);
  if (failed) return;  // The sender hears of it, and ends the link.
  if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    events.on_landed(ntohl(completion.imm_data));
  } else {
    events.on_packet(receives_[low].buffer.slice(0, completion.byte_len));
  }
}

void Rail::arm() {
  if (std::exchange(armed_, true)) return;
  const int error = ibv_req_notify_cq(completions_.get(), 0);
  if (error != 0) check(error, "wait for completions on " + info.name);
}

void Rail::on_event(const ibv_async_event& event) {
  const std::string text = ibv_event_type_str(event.event_type);
  switch (event.event_type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      for (StoppedPair& stopped : stopped_) {
        if (stopped.pair.get() == event.element.qp) stopped.done_at = {};
      }
      return;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      for (const auto& [number, pair] : pairs_) {
        if (pair->is(event.element.qp)) failed_paths_.emplace_back(pair->owner(), text);
      }
      return;
    case IBV_EVENT_PORT_ERR:
      if (event.element.port_num != device_->choice.port.number) return;
      return troubles_.push_back("The RDMA port " + info.name + " has gone down.");
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_DEVICE_FATAL:
      return troubles_.push_back("The RDMA port " + info.name + " reports a failure: " + text +
                                 ". dmesg may say more.");
    default:
      return;
  }
}

void Rail::read_events() {
  for (ibv_async_event event{}; ibv_get_async_event(device_->context.get(), &event) == 0;) {
    on_event(event);
    ibv_ack_async_event(&event);
  }
}

void Rail::on_wake() {
  read_events();
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  if (ibv_get_cq_event(channel_.get(), &queue, &unused) != 0) {
    if (errno == EAGAIN || errno == EINTR) return;
    check(-1, "wait for completions on " + info.name);  // The device was removed.
  }
  ibv_ack_cq_events(queue, 1);
  armed_ = false;
}

}  // namespace bps::verbs

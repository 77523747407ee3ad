#include "transports/verbs/rail.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "transports/verbs/queue_pair.h"

namespace bps::verbs {
namespace {

constexpr int kCompletions = 4095;  // Drivers add one, and round up to a power of two.
constexpr int kReceives = 2047;
constexpr size_t kBatch = 32;

}  // namespace

Rail::Rail(std::shared_ptr<Device> device) : device_(std::move(device)) {
  const Choice& choice = device_->choice;
  const bool roce = choice.port.type == Port::Type::kRoce;
  const int entries = std::min(kCompletions, device_->limits.max_cqe);
  const int receives = std::min({kReceives, device_->limits.max_srq_wr, entries / 2});
  // The rest is for the last completions of pairs that have been destroyed.
  send_room_ = static_cast<size_t>(entries / 4);

  ibv_context* const context = device_->context.get();
  info.name = device_->name;
  info.kind = choice.kind();
  info.network = roce ? rdma::subnet_of(choice.gid.value) : "";
  info.detail =
      info.kind + ", GID " + std::to_string(choice.gid.index) + ", " + choice.gid.value.text();
  info.advice =
      "Check that the two ports reach each other, as with ib_write_bw, and leave out those that "
      "cannot with BYTEPS_RDMA_DEVICES";
  info.numa_node = rdma::numa_node_of(std::string(context->device->ibdev_path) + "/device");
  info.ends_writes = true;
  info.max_receives = static_cast<size_t>(receives);

  channel_.reset(check(ibv_create_comp_channel(context), "create a channel on " + info.name));
  check(fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "set up the channel on " + info.name);
  // Each queue's interrupts go to the next core.
  static std::atomic<unsigned> next_vector{static_cast<unsigned>(getpid())};
  const auto vectors = static_cast<unsigned>(std::max(context->num_comp_vectors, 1));
  completions_.reset(
      check(ibv_create_cq(context, entries, nullptr, channel_.get(),
                          static_cast<int>(next_vector++ % vectors)),
            "create a queue of " + std::to_string(entries) + " completions on " + info.name));
  ibv_srq_init_attr wanted{nullptr, {static_cast<uint32_t>(receives), 1, 0}};
  receive_queue_.reset(check(ibv_create_srq(device_->domain.get(), &wanted),
                             "create a shared receive queue on " + info.name));
}

std::unique_ptr<rdma::Region> Rail::register_memory(const Slab& slab, bool peers_write) {
  // Only a completion says that a write has landed, so the order of its bytes does not matter.
  const unsigned access = IBV_ACCESS_LOCAL_WRITE |
                          (peers_write ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING : 0);
  auto registration = std::make_unique<Registration>();
  registration->device = device_;
  ibv_mr* const region = ibv_reg_mr(device_->domain.get(), slab.base, slab.size, access);
  registration->region.reset(check(region, "register memory"));
  registration->key = region->rkey;
  return registration;
}

std::unique_ptr<rdma::Path> Rail::make_path(uint64_t owner) {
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
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(),
                                [](QueuePair* pair) { return pair->post_queued(); }),
                 waiting_.end());
}

bool Rail::poll(Events& events) {
  std::array<ibv_wc, kBatch> batch;
  const int count = ibv_poll_cq(completions_.get(), batch.size(), batch.data());
  if (count < 0) throw std::runtime_error("the completion queue of " + info.name + " has failed");
  for (size_t i = 0; i < static_cast<size_t>(count); ++i) complete(batch[i], events);
  completions += static_cast<uint64_t>(count);
  if (count == 0) stopped_.clear();
  return count != 0;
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

void Rail::on_wake() {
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

// A rail of the verbs driver: one port, with a completion queue and a receive queue that all of its
// queue pairs share. The van's thread owns it.
#pragma once

#include <chrono>
#include <unordered_map>

#include "transports/verbs/device.h"

namespace bps::verbs {

class QueuePair;

class Rail final : public rdma::Rail {
 public:
  explicit Rail(std::shared_ptr<Device> device);

  std::unique_ptr<rdma::Region> register_memory(const Slab& slab, bool peers_write) override;
  std::unique_ptr<rdma::Path> make_path(uint64_t owner, bool for_packets) override;
  void add_receive(Buffer buffer, const rdma::Region& region) override;
  void flush() override;
  bool poll(Events& events) override;
  std::vector<int> wake_descriptors() const override {
    return {channel_->fd, device_->context->async_fd};
  }
  void arm() override;
  void on_wake() override;

 private:
  friend class QueuePair;

  struct Receive {
    Buffer buffer;
    ibv_sge piece;
  };

  // A closed pair stays until its last receives have completed. Destroying it would discard them,
  // and they belong to all pairs.
  struct StoppedPair {
    Owned<ibv_qp, ibv_destroy_qp> pair;
    // It goes at the first empty poll after this time. The device's event brings that forward.
    std::chrono::steady_clock::time_point done_at;
  };

  void post_receives();
  void stop(Owned<ibv_qp, ibv_destroy_qp> pair);
  void destroy_stopped_pairs();
  void read_events();
  void on_event(const ibv_async_event& event);
  void complete(const ibv_wc& completion, Events& events);

  std::shared_ptr<Device> device_;
  std::vector<Receive> receives_;
  std::vector<uint32_t> unposted_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_srq, ibv_destroy_srq> receive_queue_;
  std::vector<StoppedPair> stopped_;
  // What the device's events have said, for the next poll to report.
  std::vector<std::pair<uint64_t, std::string>> failed_paths_;
  std::vector<std::string> troubles_;
  bool armed_ = false;

  // A send's id = its pair's key in this map << 32 | its serial number. A receive's id is its
  // index.
  std::unordered_map<uint32_t, QueuePair*> pairs_;
  uint32_t last_pair_ = 0;
  std::vector<QueuePair*> waiting_;  // With sends to post.
  // How many more sends the completion queue can take, even if every send fails.
  size_t send_room_;
};

}  // namespace bps::verbs

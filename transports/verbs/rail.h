// A rail of the verbs driver: one port, with a completion queue and a receive queue that all of its
// queue pairs share. The van's thread owns it.
#pragma once

#include <unordered_map>

#include "transports/verbs/device.h"

namespace bps::verbs {

class QueuePair;

class Rail final : public rdma::Rail {
 public:
  explicit Rail(std::shared_ptr<Device> device);

  std::unique_ptr<rdma::Region> register_memory(const Slab& slab, bool peers_write) override;
  std::unique_ptr<rdma::Path> make_path(uint64_t owner) override;
  void add_receive(Buffer buffer, const rdma::Region& region) override;
  void flush() override;
  bool poll(Events& events) override;
  int wake_descriptor() const override { return channel_->fd; }
  void arm() override;
  void on_wake() override;

 private:
  friend class QueuePair;

  struct Receive {
    Buffer buffer;
    ibv_sge piece;
  };

  void post_receives();
  void complete(const ibv_wc& completion, Events& events);

  std::shared_ptr<Device> device_;
  std::vector<Receive> receives_;
  std::vector<uint32_t> unposted_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_srq, ibv_destroy_srq> receive_queue_;
  // Closed pairs stay here until the completion queue is empty. Destroying a pair discards its
  // unread completions, and with them receives that all pairs share.
  std::vector<Owned<ibv_qp, ibv_destroy_qp>> stopped_;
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

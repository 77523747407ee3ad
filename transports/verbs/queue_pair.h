// A path of the verbs driver: one reliable-connected queue pair. The van's thread owns it.
#pragma once

#include <deque>

#include "transports/verbs/rail.h"

namespace bps::verbs {

class QueuePair final : public rdma::Path {
 public:
  QueuePair(Rail& rail, uint64_t owner);
  ~QueuePair() override;

  std::string address() const override;
  void connect(const std::string& peer) override;
  void post(rdma::Post post) override;
  bool idle() const override { return sends_.empty(); }

  uint64_t owner() const { return owner_; }
  bool is(const ibv_qp* pair) const { return pair == pair_.get(); }
  bool post_queued();  // False if some must wait for room.
  // Sends complete in order, so one completion also stands for the unsignalled ones before it.
  void completed_through(uint32_t serial);

 private:
  ibv_ece options() const;
  void modify(ibv_qp_attr& attributes, int mask);

  Rail& rail_;
  uint64_t owner_;
  uint32_t number_;
  uint32_t first_psn_;
  uint32_t max_inline_ = 0;
  std::deque<rdma::Post> sends_;
  size_t posted_ = 0;          // How many of `sends_` the device has.
  uint32_t first_serial_ = 0;  // The serial number of the first of `sends_`.
  Owned<ibv_qp, ibv_destroy_qp> pair_;
};

}  // namespace bps::verbs

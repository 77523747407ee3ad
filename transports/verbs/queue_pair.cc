#include "transports/verbs/queue_pair.h"

#include <random>

namespace bps::verbs {
namespace {

constexpr uint32_t kDepth = 64;  // In posts, each of which takes up to two requests.
// Ask for a completion at least this often. Otherwise buffers would come back late and in bursts.
constexpr size_t kMaxUnsignalledBytes = size_t{1} << 20;
constexpr uint8_t kRetries = 7;        // The most that verbs allows.
constexpr uint8_t kUntilReceived = 7;  // Retry for ever. The link's own timeout bounds this.
constexpr uint8_t kNotReadyDelay = 8;  // 0.16 ms

struct Address {
  uint32_t pair;
  uint32_t psn;
  uint16_t lid;
  uint8_t mtu;
  uint8_t needs_route_header;
  std::array<uint8_t, 16> gid;
  ibv_ece options;
};

bool needs_route_header(const Device& device) {
  return device.choice.port.type == Port::Type::kRoce ||
         (device.port.flags & IBV_QPF_GRH_REQUIRED) != 0;
}

}  // namespace

QueuePair::QueuePair(Rail& rail, uint64_t owner)
    : rail_(rail),
      owner_(owner),
      number_(++rail.last_pair_),
      first_psn_(std::random_device()() & 0xffffff) {
  const Device& device = *rail_.device_;
  // No call tells how much a device takes inline. It refuses what is too much.
  for (const uint32_t inline_bytes : {220U, 96U, 48U, 0U}) {
    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = rail_.completions_.get();
    wanted.srq = rail_.receive_queue_.get();
    wanted.cap = {2 * kDepth, 0, 1, 0, inline_bytes};
    wanted.qp_type = IBV_QPT_RC;
    pair_.reset(ibv_create_qp(device.domain.get(), &wanted));
    max_inline_ = wanted.cap.max_inline_data;
    if (pair_ != nullptr) break;
  }
  check(pair_.get(), "create a queue pair on " + device.name);
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = device.choice.port.number;
  attributes.pkey_index = device.options.partition_index;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  rail_.pairs_.emplace(number_, this);
}

QueuePair::~QueuePair() {
  rail_.pairs_.erase(number_);
  auto& waiting = rail_.waiting_;
  waiting.erase(std::remove(waiting.begin(), waiting.end(), this), waiting.end());
  rail_.send_room_ += posted_;
  rail_.stop(std::move(pair_));
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask) {
  const int error = ibv_modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE);
  if (error == 0) return;
  // On RoCE this is where the kernel looks for the route and the neighbour. If that times out, the
  // link is dialled again, like any other whose peer is silent.
  throw std::runtime_error(rail_.info.name + " (" + rail_.info.detail +
                           ") cannot connect to its peer's port: " +
                           std::generic_category().message(error) + ". " + rail_.info.advice);
}

// The vendor's extensions that this pair would use, such as adaptive routing on RoCE. They are all
// zero if the device has none.
ibv_ece QueuePair::options() const {
  ibv_ece own{};
  return ibv_query_ece(pair_.get(), &own) == 0 ? own : ibv_ece{};
}

std::string QueuePair::address() const {
  const Device& device = *rail_.device_;
  const Address own{pair_->qp_num,
                    first_psn_,
                    device.port.lid,
                    static_cast<uint8_t>(device.port.active_mtu),
                    needs_route_header(device),
                    device.choice.gid.value.bytes,
                    options()};
  return {reinterpret_cast<const char*>(&own), sizeof own};
}

void QueuePair::connect(const std::string& peer) {
  Address remote{};
  if (peer.size() != sizeof remote) throw Garbled();
  std::memcpy(&remote, peer.data(), sizeof remote);
  const Device& device = *rail_.device_;
  const Gid& gid = device.choice.gid;
  // The device keeps those that both ends have. If it refuses, the pair goes without.
  if (remote.options.vendor_id != 0 && remote.options.vendor_id == options().vendor_id) {
    ibv_set_ece(pair_.get(), &remote.options);
  }

  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.path_mtu = static_cast<ibv_mtu>(std::min<int>(device.port.active_mtu, remote.mtu));
  attributes.dest_qp_num = remote.pair;
  attributes.rq_psn = remote.psn;
  attributes.min_rnr_timer = kNotReadyDelay;
  attributes.ah_attr.port_num = device.choice.port.number;
  attributes.ah_attr.dlid = remote.lid;
  attributes.ah_attr.sl = device.options.service_level;
  if (needs_route_header(device) || remote.needs_route_header != 0) {
    attributes.ah_attr.is_global = 1;
    ibv_global_route& route = attributes.ah_attr.grh;
    std::memcpy(route.dgid.raw, remote.gid.data(), remote.gid.size());
    route.sgid_index = static_cast<uint8_t>(gid.index);
    route.hop_limit = 255;
    route.traffic_class = device.options.traffic_class;
  }
  modify(attributes, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

  attributes.qp_state = IBV_QPS_RTS;
  attributes.sq_psn = first_psn_;
  attributes.timeout = device.ack_timeout;
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kUntilReceived;
  modify(attributes, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC);
}

void QueuePair::post(rdma::Post post) {
  if (posted_ == sends_.size()) rail_.waiting_.push_back(this);
  sends_.push_back(std::move(post));
}

// A switch may spread the packets of a plain write over many routes, but not those of a write with
// an immediate value. So that value follows in an empty write of its own.
bool QueuePair::post_queued() {
  const size_t count = std::min({sends_.size() - posted_, kDepth - posted_, rail_.send_room_});
  if (count == 0) return false;
  std::array<ibv_send_wr, size_t{2} * kDepth> requests;
  std::array<ibv_sge, kDepth> pieces;
  size_t used = 0;
  size_t unsignalled = 0;
  for (size_t i = 0; i < count; ++i) {
    const rdma::Post& send = sends_[posted_ + i];
    ibv_send_wr* request = &(requests[used++] = {});
    request->wr_id = uint64_t{number_} << 32 | static_cast<uint32_t>(first_serial_ + posted_ + i);
    request->sg_list = &(pieces[i] = piece_of(send.data, *send.region));
    request->num_sge = 1;
    request->opcode = send.target ? IBV_WR_RDMA_WRITE : IBV_WR_SEND;
    if (send.target) {
      request->wr.rdma = {send.target->address, static_cast<uint32_t>(send.target->key)};
      request = &(requests[used++] = *request);
      request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
      request->num_sge = 0;
      request->imm_data = htonl(send.target->write_id);
    } else if (send.data.size() <= max_inline_) {
      request->send_flags |= IBV_SEND_INLINE;
    }
    unsignalled += send.data.size();
    if (i + 1 == count || unsignalled >= kMaxUnsignalledBytes) {
      request->send_flags |= IBV_SEND_SIGNALED;
      unsignalled = 0;
    }
  }
  for (size_t i = 1; i < used; ++i) requests[i - 1].next = &requests[i];
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair_.get(), requests.data(), &refused);
  if (error != 0) check(error, "send on " + rail_.info.name);
  posted_ += count;
  rail_.send_room_ -= count;
  rail_.counts.posts += count;
  ++rail_.counts.post_calls;
  return posted_ == sends_.size();
}

void QueuePair::completed_through(uint32_t serial) {
  const uint32_t count = serial - first_serial_ + 1;
  if (count > posted_) return;
  sends_.erase(sends_.begin(), sends_.begin() + count);
  first_serial_ += count;
  posted_ -= count;
  rail_.send_room_ += count;
}

}  // namespace bps::verbs

#include "transports/fabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <chrono>

#include "transports/erase_where.h"

namespace bps::fabric {
namespace {

// The rest of the provider's queue is for posts that never complete.
constexpr size_t kMaxSends = 512;
constexpr size_t kMaxSendsOfRoute = 128;  // So that a frozen peer leaves room for the others.
constexpr uint32_t kPollsBetweenEvents = 256;
constexpr const char* kRxmOnVerbs = "verbs;ofi_rxm";

}  // namespace

Endpoint::Endpoint(std::shared_ptr<Domain> domain, rdma::Counts& counts)
    : domain_(std::move(domain)),
      counts_(counts),
      send_room_(std::min(kMaxSends, domain_->attributes->tx_attr->size)) {
  const std::string& name = domain_->info.name;
  fi_info* const attributes = domain_->attributes.get();
  fid_domain* const parent = domain_->domain.get();
  fi_eq_attr event_queue{};
  event_queue.wait_obj = FI_WAIT_NONE;
  events_ = create<fid_eq>("an event queue on " + name, [&](auto out) {
    return fi_eq_open(domain_->fabric.get(), &event_queue, out, nullptr);
  });
  fi_av_attr table{};
  table.type = FI_AV_TABLE;
  addresses_ = create<fid_av>("an address vector on " + name,
                              [&](auto out) { return fi_av_open(parent, &table, out, nullptr); });
  fi_cq_attr queue{};
  queue.format = FI_CQ_FORMAT_DATA;
  queue.wait_obj = FI_WAIT_NONE;
  // Landed writes count too.
  queue.size = 2 * (attributes->tx_attr->size + attributes->rx_attr->size);
  completions_ = create<fid_cq>("a completion queue on " + name,
                                [&](auto out) { return fi_cq_open(parent, &queue, out, nullptr); });
  endpoint_ = create<fid_ep>("an endpoint on " + name, [&](auto out) {
    return fi_endpoint(parent, attributes, out, nullptr);
  });
  const std::string action = "enable an endpoint on " + name;
  check(fi_ep_bind(endpoint_.get(), &events_->fid, 0), action);
  check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), action);
  check(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV), action);
  const int enabled = fi_enable(endpoint_.get());
  if (enabled == -FI_EINVAL && domain_->info.kind == kRxmOnVerbs) {
    throw std::runtime_error("it cannot " + action +
                             ". ofi_rxm sizes its queue for FI_UNIVERSE_SIZE peers, which may be "
                             "too much for this device. Set that to the number of roles, or use "
                             "DMLC_ENABLE_RDMA=1.");
  }
  check(enabled, action);
  address_.resize(256);
  size_t length = address_.size();
  check(fi_getname(&endpoint_->fid, address_.data(), &length), "get the address of " + name);
  address_.resize(length);
}

// Reads completions until they stop, since ofi_rxm 1.17 over verbs crashes if an endpoint is closed
// with arrivals unread. Peers get no more credit and no more grants, so they soon fall silent.
Endpoint::~Endpoint() {
  using Clock = std::chrono::steady_clock;
  if (domain_->info.kind != kRxmOnVerbs) return;
  const Clock::time_point limit = Clock::now() + std::chrono::seconds(1);
  for (Clock::time_point heard = Clock::now(), now = heard;
       now < std::min(limit, heard + std::chrono::milliseconds(20)); now = Clock::now()) {
    fi_cq_data_entry entry{};
    fi_cq_err_entry failure{};
    const ssize_t count = fi_cq_read(completions_.get(), &entry, 1);
    if (count == -FI_EAVAIL) fi_cq_readerr(completions_.get(), &failure, 0);
    if (count != -FI_EAGAIN) heard = Clock::now();
  }
}

fi_addr_t Endpoint::resolve(const std::string& address) {
  if (const auto known = peers_.find(address); known != peers_.end()) return known->second;
  // The provider reads as many bytes as its own addresses have, or up to a zero.
  if (domain_->attributes->addr_format != FI_ADDR_STR && address.size() != address_.size()) {
    throw Garbled();
  }
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(addresses_.get(), address.c_str(), 1, &peer, 0, nullptr) != 1) {
    const rdma::RailInfo& info = domain_->info;
    throw std::runtime_error(info.name + " does not accept its peer's address. " + info.advice);
  }
  return peers_[address] = peer;
}

void Endpoint::add_receive(Buffer buffer, const rdma::Region* region) {
  unposted_.push_back(&operations_.emplace_back(
      Operation{{}, std::move(buffer), Domain::descriptor_of(region), nullptr, false}));
}

void Endpoint::post(const std::shared_ptr<Route>& route, rdma::Post post) {
  if (route->queued.empty()) waiting_.push_back(route);
  route->queued.push_back(std::move(post));
}

// What the provider has no room for stays queued. Polling makes room.
void Endpoint::flush() {
  for (; !unposted_.empty(); unposted_.pop_back()) {
    Operation& receive = *unposted_.back();
    const ssize_t result = fi_recv(endpoint_.get(), receive.buffer.data(), receive.buffer.size(),
                                   receive.descriptor, FI_ADDR_UNSPEC, &receive);
    if (result == -FI_EAGAIN) break;
    if (result != 0) check(result, "post a receive on " + domain_->info.name);
  }
  erase_where(waiting_, [this](const auto& route) { return post_queued(route); });
}

bool Endpoint::post_queued(const std::shared_ptr<Route>& route) {
  for (; !route->queued.empty(); route->queued.pop_front()) {
    if (send_room_ == 0 || route->in_flight == kMaxSendsOfRoute) return false;
    if (spare_.empty()) spare_.push_back(&operations_.emplace_back());
    Operation& send = *spare_.back();
    auto& [data, region, target] = route->queued.front();
    void* const descriptor = Domain::descriptor_of(region);
    const ssize_t result =
        target ? fi_writedata(endpoint_.get(), data.data(), data.size(), descriptor,
                              target->write_id, route->peer, target->address, target->key, &send)
               : fi_send(endpoint_.get(), data.data(), data.size(), descriptor, route->peer, &send);
    if (result == -FI_EAGAIN) return false;
    if (result != 0) {
      refusals_.emplace_back(route->owner, text_of(result));
      route->queued.clear();
      break;
    }
    spare_.pop_back();
    send.buffer = std::move(data);
    send.route = route;
    send.is_write = target.has_value();
    ++route->in_flight;
    --send_room_;
    ++counts_.posts;
    ++counts_.post_calls;
  }
  return true;
}

size_t& Endpoint::stranded(const Operation& operation) {
  return operation.is_write ? counts_.stranded_writes : counts_.stranded_packets;
}

// A buffer of the van's stays held, or a peer that wakes up could be sent another message's bytes.
// A tensor cannot wait. Its slab stays mapped, and the layer above keeps it unchanged for as long
// as that peer belongs to the job.
void Endpoint::abandon(Route& route) {
  route.queued.clear();
  route.is_abandoned = true;
  if (route.in_flight == 0) return;
  send_room_ += route.in_flight;
  for (Operation& operation : operations_) {
    if (operation.route.get() != &route) continue;
    ++stranded(operation);
    if (operation.buffer.is_borrowed()) operation.buffer = Buffer();
  }
}

bool Endpoint::poll(rdma::Rail::Events& events) {
  const bool refused = !refusals_.empty();
  for (const auto& [owner, reason] : std::exchange(refusals_, {})) {
    events.on_path_failed(owner, reason);
  }
  if (++polls_ % kPollsBetweenEvents == 0) drain_events();
  std::array<fi_cq_data_entry, 32> batch;
  const ssize_t count = fi_cq_read(completions_.get(), batch.data(), batch.size());
  if (count == -FI_EAVAIL) {
    read_failure(events);
    return true;
  }
  if (count == -FI_EAGAIN || count == 0) return refused;
  if (count < 0) check(count, "read completions on " + domain_->info.name);
  for (size_t i = 0; i < static_cast<size_t>(count); ++i) {
    if ((batch[i].flags & FI_REMOTE_WRITE) != 0) {
      events.on_landed(static_cast<uint32_t>(batch[i].data));
    } else {
      complete(batch[i].op_context, batch[i].len, nullptr, events);
    }
  }
  counts_.completions += static_cast<uint64_t>(count);
  return true;
}

void Endpoint::read_failure(rdma::Rail::Events& events) {
  fi_cq_err_entry failure{};
  if (fi_cq_readerr(completions_.get(), &failure, 0) != 1) return;
  // A failed write into our memory is no operation of ours. Its sender will notice.
  if (failure.op_context == nullptr || (failure.flags & FI_REMOTE_WRITE) != 0) return;
  std::string reason = fi_strerror(failure.err);
  const char* detail =
      fi_cq_strerror(completions_.get(), failure.prov_errno, failure.err_data, nullptr, 0);
  if (failure.prov_errno != 0 && detail != nullptr) reason += std::string(" (") + detail + ")";
  complete(failure.op_context, 0, reason.c_str(), events);
}

// EFA reports here what fails inside the provider, such as fetching a dead peer's write, and aborts
// if there is no such queue. An event names no peer. The link that it concerns ends by itself.
void Endpoint::drain_events() {
  for (ssize_t result = -FI_EAVAIL; result == -FI_EAVAIL || result > 0;) {
    uint32_t event = 0;
    fi_eq_entry entry{};
    fi_eq_err_entry failure{};
    result = fi_eq_read(events_.get(), &event, &entry, sizeof entry, 0);
    if (result == -FI_EAVAIL)
      result = std::max<ssize_t>(fi_eq_readerr(events_.get(), &failure, 0), 0);
  }
}

void Endpoint::complete(void* context, size_t received, const char* error,
                        rdma::Rail::Events& events) {
  Operation& operation = *static_cast<Operation*>(context);
  if (operation.route == nullptr) {
    unposted_.push_back(&operation);
    if (error == nullptr) events.on_packet(operation.buffer.slice(0, received));
    return;
  }
  const std::shared_ptr<Route> route = std::move(operation.route);
  operation.buffer = Buffer();
  spare_.push_back(&operation);
  --route->in_flight;
  if (route->is_abandoned) {
    --stranded(operation);
    return;
  }
  ++send_room_;
  if (error != nullptr) events.on_path_failed(route->owner, error);
}

}  // namespace bps::fabric

#include "transports/fabric/rails.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "transports/fabric/endpoint.h"
#include "transports/fabric/turnstile.h"

namespace bps::fabric {
namespace {

class RoutedPath final : public rdma::Path {
 public:
  RoutedPath(Endpoint& endpoint, uint64_t owner) : endpoint_(endpoint) { route_->owner = owner; }
  ~RoutedPath() override { endpoint_.abandon(*route_); }

  std::string address() const override { return endpoint_.address(); }
  void connect(const std::string& peer) override { route_->peer = endpoint_.resolve(peer); }
  void post(rdma::Post post) override { endpoint_.post(route_, std::move(post)); }
  bool idle() const override { return route_->idle(); }

 private:
  Endpoint& endpoint_;
  std::shared_ptr<Route> route_ = std::make_shared<Route>();
};

class RailWithSharedEndpoints final : public rdma::Rail {
 public:
  explicit RailWithSharedEndpoints(std::shared_ptr<Domain> domain)
      : domain_(std::move(domain)), for_writes_(domain_, counts) {
    max_receives = domain_->attributes->rx_attr->size;
    if (!domain_->needs(FI_MR_ENDPOINT)) for_packets_.emplace(domain_, counts);
  }

  std::unique_ptr<rdma::Region> register_memory(const Slab& slab, bool peers_write) override {
    return domain_->register_memory(slab, peers_write, for_writes_.handle());
  }
  std::unique_ptr<rdma::Path> make_path(uint64_t owner, bool for_packets) override {
    return std::make_unique<RoutedPath>(endpoint(for_packets), owner);
  }
  void add_receive(Buffer buffer, const rdma::Region& region) override {
    endpoint(receives_++ % kReceivesForEachProbe != 0).add_receive(std::move(buffer), &region);
  }
  void flush() override {
    if (for_packets_) for_packets_->flush();
    for_writes_.flush();
  }
  bool poll(Events& events) override {
    const bool has_packets = for_packets_ && for_packets_->poll(events);
    return for_writes_.poll(events) || has_packets;
  }

 private:
  // The only packet that a path for writes ever carries is its probe.
  static constexpr size_t kReceivesForEachProbe = 16;

  Endpoint& endpoint(bool for_packets) {
    return for_packets && for_packets_ ? *for_packets_ : for_writes_;
  }

  std::shared_ptr<Domain> domain_;
  Endpoint for_writes_;
  std::optional<Endpoint> for_packets_;  // Unless a region can serve only one endpoint.
  size_t receives_ = 0;
};

// Keeps what a poll has found, until it is known to be good.
class HeldEvents final : public rdma::Rail::Events {
 public:
  void on_packet(const Buffer& packet) override { packets_.push_back(packet); }
  void on_landed(uint32_t write_id) override { landed_.push_back(write_id); }
  void on_path_failed(uint64_t owner, const std::string& reason) override {
    failure_ = {owner, reason};
  }
  void on_trouble(const std::string& /*warning*/) override {}  // An endpoint reports none.

  void pass_on(Events& events) const {
    for (const Buffer& packet : packets_) events.on_packet(packet);
    for (const uint32_t write_id : landed_) events.on_landed(write_id);
    if (failure_) events.on_path_failed(failure_->first, failure_->second);
  }

 private:
  std::vector<Buffer> packets_;  // They stay as they are until the next flush.
  std::vector<uint32_t> landed_;
  std::optional<std::pair<uint64_t, std::string>> failure_;
};

class PathWithEndpoint final : public rdma::Path {
 public:
  using List = std::vector<PathWithEndpoint*>;

  // It is in `connected` from connect() on.
  PathWithEndpoint(const std::shared_ptr<Domain>& domain, rdma::Counts& counts, uint64_t owner,
                   List& connected)
      : connected_(connected), endpoint_(domain, counts) {
    route_->owner = owner;
    if (domain->info.kind == "shm") turnstile_.emplace();
    for (size_t at = 0; at < receives_.size(); at += rdma::kPacketBytes) {
      endpoint_.add_receive(Buffer(&receives_[at], rdma::kPacketBytes, nullptr), nullptr);
    }
  }
  ~PathWithEndpoint() override {
    if (!peers_file_.empty()) unlink(peers_file_.c_str());
    connected_.erase(std::remove(connected_.begin(), connected_.end(), this), connected_.end());
  }

  // The address begins with the turnstile's id.
  std::string address() const override {
    const int id = turnstile_ ? turnstile_->id() : 0;
    return std::string(reinterpret_cast<const char*>(&id), sizeof id) + endpoint_.address();
  }
  void connect(const std::string& peer) override {
    int id = 0;
    if (peer.size() < sizeof id) throw Garbled();
    std::memcpy(&id, peer.data(), sizeof id);
    const std::string address = peer.substr(sizeof id);
    if (turnstile_) {
      turnstile_->join(id);
      peers_file_ = "/dev/shm/" + address.substr(address.rfind('/') + 1);
    }
    route_->peer = endpoint_.resolve(address);
    connected_.push_back(this);
  }
  void post(rdma::Post post) override { endpoint_.post(route_, std::move(post)); }
  bool idle() const override { return route_->idle(); }

  void flush() {
    if (!turnstile_) return endpoint_.flush();
    if (!endpoint_.has_posts_queued() || !turnstile_->enter()) return;
    endpoint_.flush();
    turnstile_->leave();
  }
  bool poll(rdma::Rail::Events& events) {
    if (!turnstile_) return endpoint_.poll(events);
    if (!turnstile_->enter()) return false;
    HeldEvents held;
    const bool has_found = endpoint_.poll(held);
    if (turnstile_->leave()) held.pass_on(events);
    return has_found;
  }

 private:
  static constexpr size_t kReceives = 32;  // More than a link's credit.

  List& connected_;
  std::string
      peers_file_;  // In which `shm` keeps the peer's queues. A killed peer leaves it behind.
  std::vector<std::byte> receives_ = std::vector<std::byte>(kReceives * rdma::kPacketBytes);
  std::shared_ptr<Route> route_ = std::make_shared<Route>();
  Endpoint endpoint_;
  std::optional<Turnstile> turnstile_;  // It closes before the endpoint lets go of its buffers.
};

// Its paths have their own receives, so it asks for none.
class RailWithEndpointForEachPath final : public rdma::Rail {
 public:
  explicit RailWithEndpointForEachPath(std::shared_ptr<Domain> domain)
      : domain_(std::move(domain)) {}

  std::unique_ptr<rdma::Region> register_memory(const Slab& slab, bool peers_write) override {
    return domain_->register_memory(slab, peers_write, nullptr);
  }
  std::unique_ptr<rdma::Path> make_path(uint64_t owner, bool /*for_packets*/) override {
    return std::make_unique<PathWithEndpoint>(domain_, counts, owner, paths_);
  }
  void add_receive(Buffer /*buffer*/, const rdma::Region& /*region*/) override {}
  void flush() override {
    for (PathWithEndpoint* path : paths_) path->flush();
  }
  bool poll(Events& events) override {
    bool any = false;
    for (PathWithEndpoint* path : paths_) any |= path->poll(events);
    return any;
  }

 private:
  std::shared_ptr<Domain> domain_;
  PathWithEndpoint::List paths_;
};

}  // namespace

std::unique_ptr<rdma::Rail> open_rail(const fi_info& attributes, const rdma::RailInfo& info) {
  auto domain = std::make_shared<Domain>(attributes, info);
  if (info.stops_with_path) return std::make_unique<RailWithEndpointForEachPath>(std::move(domain));
  return std::make_unique<RailWithSharedEndpoints>(std::move(domain));
}

}  // namespace bps::fabric

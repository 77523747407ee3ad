// A reliable datagram endpoint, with its queues and its operations. The van's thread owns it.
//
// It asks only for what EFA gives: no order, no wait object, no source addresses and no progress
// but by polling. It meets every registration mode, and gives each operation its own context.
#pragma once

#include <deque>
#include <unordered_map>

#include "transports/fabric/domain.h"

namespace bps::fabric {

// The part of a path that its operations keep alive.
struct Route {
  uint64_t owner = 0;
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  std::deque<rdma::Post> queued;
  size_t in_flight = 0;
  bool is_abandoned = false;

  bool idle() const { return queued.empty() && in_flight == 0; }
};

class Endpoint {
 public:
  Endpoint(std::shared_ptr<Domain> domain, rdma::Counts& counts);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  fid_ep* handle() const { return endpoint_.get(); }
  const std::string& address() const { return address_; }
  fi_addr_t resolve(const std::string& address);

  // These four are as in Rail and Path.
  void add_receive(Buffer buffer, const rdma::Region* region);
  void post(const std::shared_ptr<Route>& route, rdma::Post post);
  void flush();
  bool poll(rdma::Rail::Events& events);
  // Stops counting on the completions of a route whose path is gone. Its peer may be dead.
  void abandon(Route& route);

  bool has_posts_queued() const { return !waiting_.empty() || !unposted_.empty(); }

 private:
  struct Operation {
    // The provider owns this until the completion. It must be the first member.
    fi_context2 context;
    Buffer buffer;
    void* descriptor;
    std::shared_ptr<Route> route;  // Null for a receive.
    bool is_write;
  };

  bool post_queued(const std::shared_ptr<Route>& route);
  void read_failure(rdma::Rail::Events& events);
  void drain_events();
  void complete(void* context, size_t received, const char* error, rdma::Rail::Events& events);
  size_t& stranded(const Operation& operation);

  std::shared_ptr<Domain> domain_;
  rdma::Counts& counts_;
  std::deque<Operation> operations_;
  std::vector<Operation*> spare_;
  std::vector<Operation*> unposted_;  // Receives.
  std::vector<std::shared_ptr<Route>> waiting_;
  std::vector<std::pair<uint64_t, std::string>> refusals_;  // For the next poll to report.
  size_t send_room_;
  uint32_t polls_ = 0;
  std::string address_;
  std::unordered_map<std::string, fi_addr_t> peers_;
  Owned<fid_eq> events_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> completions_;
  Owned<fid_ep> endpoint_;
};

}  // namespace bps::fabric

// The store: values that a rank puts on a server process and gets back unsummed, as with ps-lite's
// push and pull. Only `bps bench` uses it.
//
// A rank's requests for one key all take the same link, so a get sees every earlier put of that
// rank. Each I/O thread owns one client and one server.
#pragma once

#include "ps_core/endpoint/collector.h"
#include "ps_core/endpoint/context.h"
#include "ps_core/ops/tensor_lease.h"

namespace bps {

class StoreClient {
 public:
  explicit StoreClient(EndpointContext& context) : context_(context) {}

  // Starts a put or a get.
  void submit(const std::shared_ptr<Operation>& operation);
  // Where the piece of a value should land. Empty unless a get waits for it.
  Buffer output_for(const Header& header) const;
  void on_reply(const Header& header, const Buffer& payload);
  // The server's values are gone. Throws a Failure now if a request waits for that server, and
  // otherwise at the next request for it.
  void on_server_lost(const ServerChange& change);

 private:
  EndpointContext& context_;
  // By request id, which is the operation's sequence number.
  std::unordered_map<uint64_t, TensorLease> unanswered_;
  std::unordered_map<uint32_t, Failure> losses_;  // By the server's number.
};

class StoreServer {
 public:
  explicit StoreServer(EndpointContext& context) : context_(context) {}

  void on_put(uint32_t from, const Header& header, Buffer payload);
  void on_get(uint32_t from, const Header& header);

 private:
  EndpointContext& context_;
  // By key. A value stays in the buffers that its pieces arrived in.
  std::unordered_map<uint64_t, std::vector<Buffer>> values_;
};

}  // namespace bps

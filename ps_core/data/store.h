// Values that a rank puts on a server process and gets back, unsummed: ps-lite's push and pull.
// Only `bps bench` uses it.
// Requests for one key take one link, so a get sees every put that its rank made before it.
#pragma once

#include "ps_core/data/collector.h"
#include "ps_core/data/post.h"
#include "ps_core/data/tensor_lease.h"

namespace bps {

class StoreClient {
 public:
  explicit StoreClient(Post& post) : post_(post) {}

  void submit(const std::shared_ptr<Operation>& operation);
  Buffer output_for(const Header& header) const;
  void on_reply(const Header& header, const Buffer& payload);
  void on_server_lost(const ServerChange& change);  // Nothing can stand in for its values.

 private:
  Post& post_;
  std::unordered_map<uint64_t, TensorLease> open_;  // By sequence.
  std::unordered_map<uint32_t, Failure> losses_;    // By server.
};

class StoreServer {
 public:
  explicit StoreServer(Post& post) : post_(post) {}

  void on_put(uint32_t from, const Header& header, Buffer payload);
  void on_get(uint32_t from, const Header& header);

 private:
  Post& post_;
  // A value stays in the buffers that it arrived in.
  std::unordered_map<uint64_t, std::vector<Buffer>> values_;
};

}  // namespace bps

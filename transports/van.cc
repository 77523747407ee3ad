#include "transports/van.h"

#include "transports/healing.h"
#include "transports/rdma/rdma_van.h"
#include "transports/shm/shm_van.h"
#include "transports/tcp/tcp_van.h"

namespace bps {
namespace {

// An acknowledgement costs TCP a system call. On RDMA it travels with the next grant.
constexpr size_t kTcpAckBytes = size_t{96} << 10;
constexpr size_t kRdmaAckBytes = size_t{8} << 10;

}  // namespace

std::unique_ptr<Van> make_van(const std::string& name, const VanContext& context) {
  if (name == "shm") return make_shm_van(context);
  if (name == "tcp") return make_healing(make_tcp_van, context, kTcpAckBytes);
  return make_healing([&](const VanContext& inner) { return make_rdma_van(name, inner); }, context,
                      kRdmaAckBytes);
}

}  // namespace bps

// Chooses the provider and its domains, from libfabric's list. It calls no library.
#pragma once

#include "transports/rdma/devices.h"
#include "transports/rdma/rail.h"

namespace bps::fabric {

struct DomainInfo {
  std::string provider;  // Such as "efa" or "verbs;ofi_rxm".
  std::string fabric;
  std::string domain;
  std::optional<rdma::Ip> address;  // For providers that go by IP addresses.
};

// Whether the provider runs without an RDMA device, over sockets or shared memory.
bool is_software(const std::string& provider);

// Returns the indices of at least one domain, or throws a std::runtime_error with the cause and the
// next step. `wanted` is FI_PROVIDER, by which libfabric has filtered the list already. The
// provider's other domains are added to `left_out`, with the reason.
std::vector<size_t> choose_domains(const std::vector<DomainInfo>& domains,
                                   const rdma::Request& request, const std::string& wanted,
                                   std::vector<std::string>& left_out);

}  // namespace bps::fabric

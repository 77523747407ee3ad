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

// Returns the indices of at least one domain, or throws a std::runtime_error with the cause and the
// next step. `wanted` is FI_PROVIDER, by which libfabric has filtered the list already.
std::vector<size_t> choose_domains(const std::vector<DomainInfo>& domains,
                                   const rdma::Request& request, const std::string& wanted);

}  // namespace bps::fabric

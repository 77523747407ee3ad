// Chooses the provider and its domains, from what libfabric offers. It calls no library.
#pragma once

#include "transports/rdma/devices.h"
#include "transports/rdma/rail.h"

namespace bps::fabric {

struct Offer {
  std::string provider;  // Such as "efa" or "verbs;ofi_rxm".
  std::string fabric;
  std::string domain;
  std::optional<rdma::Ip> address;  // For providers that go by IP addresses.
};

// The indices of at least one. Otherwise throws std::runtime_error with the cause and the next
// step. `wanted` is FI_PROVIDER, which libfabric has applied to the offers already.
std::vector<size_t> choose_domains(const std::vector<Offer>& offers, const rdma::Request& request,
                                   const std::string& wanted);

}  // namespace bps::fabric

#include "transports/fabric/providers.h"

namespace bps::fabric {
namespace {

using rdma::Ip;
using rdma::joined;

constexpr const char* kGetEfa =
    "On AWS, attach an EFA to the instance, run the EFA installer, and check with `fi_info -p "
    "efa`.";

std::string core_of(const std::string& provider) { return provider.substr(0, provider.find(';')); }

void add_once(std::vector<std::string>& items, const std::string& item) {
  if (std::count(items.begin(), items.end(), item) == 0) items.push_back(item);
}

std::string choose_provider(const std::vector<DomainInfo>& domains, const std::string& wanted) {
  std::vector<std::string> providers;
  for (const DomainInfo& domain : domains) add_once(providers, domain.provider);
  if (std::count(providers.begin(), providers.end(), "efa") != 0) return "efa";
  const auto hardware = std::find_if_not(providers.begin(), providers.end(), is_software);
  if (hardware != providers.end()) return *hardware;
  const bool named = !wanted.empty() && wanted[0] != '^';
  if (named && !providers.empty()) return providers[0];
  if (named) {
    throw std::runtime_error("libfabric has no device for FI_PROVIDER=" + wanted +
                             " with reliable messages and remote writes. `fi_info -t FI_EP_RDM` "
                             "lists what it has, once FI_PROVIDER is unset. " +
                             kGetEfa);
  }
  std::string problem = std::string("libfabric finds no EFA or other RDMA device. ") + kGetEfa;
  if (!providers.empty()) {
    problem += " To run over one of its other providers (" + joined(providers) +
               ") all the same, name it in FI_PROVIDER.";
  }
  throw std::runtime_error(problem);
}

}  // namespace

// A provider counts as software unless it is known to need an RDMA device, since some quietly fall
// back to sockets.
bool is_software(const std::string& provider) {
  constexpr std::array kHardware{"efa", "verbs", "cxi", "gni", "opx", "psm2"};
  return std::count(kHardware.begin(), kHardware.end(), core_of(provider)) == 0;
}

std::vector<size_t> choose_domains(const std::vector<DomainInfo>& domains,
                                   const rdma::Request& request, const std::string& wanted,
                                   std::vector<std::string>& left_out) {
  const std::string provider = choose_provider(domains, wanted);
  const Ip own = Ip::parse(request.address);
  // A software provider goes where TCP would go, so it has no use for a list of devices.
  const bool software = is_software(provider);
  const std::string devices = software ? "" : request.options.devices;

  std::vector<size_t> candidates;
  std::vector<std::string> owners;
  bool has_own = false;
  for (size_t i = 0; i < domains.size(); ++i) {
    const DomainInfo& domain = domains[i];
    // efa-direct leaves out the part of the provider that keeps a message until its receive comes.
    if (domain.provider != provider || domain.fabric == "efa-direct") continue;
    if (!domain.address || *domain.address == own) {
      has_own = true;
      candidates.push_back(i);
    } else if (!domain.address->is_link_local()) {
      add_once(owners, domain.address->text() + " (" + domain.domain + ")");
      if (!software && domain.address->is_v4() == own.is_v4()) candidates.push_back(i);
    }
  }
  if (candidates.empty() || (!has_own && devices.empty())) {
    throw std::runtime_error(rdma::foreign_address_problem(request.address, owners));
  }

  // A domain may have several addresses. The role's own is preferred, in the place of the first.
  for (size_t& index : candidates) {
    for (const size_t other : candidates) {
      const DomainInfo& domain = domains[other];
      const bool is_better = domain.address == own && !(domains[index].address == own);
      if (is_better && domain.domain == domains[index].domain) index = other;
    }
  }

  const rdma::DeviceFilter filter(devices);
  std::vector<std::string> names;
  std::vector<size_t> chosen;
  for (const size_t index : candidates) {
    const std::string& name = domains[index].domain;
    if (std::count(names.begin(), names.end(), name) != 0) continue;
    names.push_back(name);
    if (filter.admits(name)) {
      chosen.push_back(index);
    } else {
      left_out.push_back(name + rdma::kFilteredOut);
    }
  }
  const std::string unmatched = filter.unmatched(names);
  if (chosen.empty() || !unmatched.empty()) {
    throw std::runtime_error("\"" + (unmatched.empty() ? devices : unmatched) +
                             "\" in BYTEPS_RDMA_DEVICES gives none of the domains of " + provider +
                             ": " + joined(names) + ". Correct it, or unset it.");
  }
  return chosen;
}

}  // namespace bps::fabric

// The libfabric driver's entry point, which lists the domains and offers the chosen ones.
#include <rdma/fi_errno.h>

#include <cstdio>
#include <cstdlib>

#include "transports/fabric/providers.h"
#include "transports/fabric/rails.h"

namespace bps::fabric {
namespace {

Owned<fi_info> list_domains() {
  const Owned<fi_info> hints(fi_allocinfo());
  if (hints == nullptr) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  fi_domain_attr& domain = *hints->domain_attr;
  domain.mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  domain.threading = FI_THREAD_DOMAIN;
  domain.control_progress = domain.data_progress = FI_PROGRESS_MANUAL;
  domain.resource_mgmt = FI_RM_ENABLED;
  domain.cq_data_size = sizeof(rdma::Target::write_id);
  fi_info* found = nullptr;
  // From 1.18 on, EFA uses the card's own RDMA wherever there is any.
  const uint32_t version = std::min<uint32_t>(
      {fi_version(), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 18)});
  const int result = fi_getinfo(version, nullptr, nullptr, 0, hints.get(), &found);
  if (result != 0 && result != -FI_ENODATA) {
    throw std::runtime_error(std::string("libfabric cannot list its providers: ") +
                             fi_strerror(-result) + ". FI_LOG_LEVEL=warn says more.");
  }
  return Owned<fi_info>(found);
}

DomainInfo summarise(const fi_info& info) {
  const auto text = [](const char* name) { return std::string(name != nullptr ? name : ""); };
  DomainInfo domain{text(info.fabric_attr->prov_name), text(info.fabric_attr->name),
                    text(info.domain_attr->name), std::nullopt};
  const uint32_t format = info.addr_format;
  const bool by_ip = format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
  if (by_ip && info.src_addr != nullptr) {
    domain.address = rdma::Ip::from(static_cast<const sockaddr*>(info.src_addr));
  }
  return domain;
}

int numa_node_of(const fi_info& info) {
  if (info.nic == nullptr || info.nic->bus_attr == nullptr ||
      info.nic->bus_attr->bus_type != FI_BUS_PCI) {
    return -1;
  }
  const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
  std::array<char, 64> path{};
  std::snprintf(path.data(), path.size(), "/sys/bus/pci/devices/%04x:%02x:%02x.%x", pci.domain_id,
                pci.bus_id, pci.device_id, pci.function_id);
  return rdma::numa_node_of(path.data());
}

rdma::RailInfo describe(const fi_info& info, const DomainInfo& domain) {
  rdma::RailInfo rail;
  rail.name = domain.domain;
  rail.kind = domain.provider;
  rail.network = domain.address ? rdma::subnet_of(*domain.address) : "";
  rail.detail = domain.provider + (domain.address ? ", " + domain.address->text() : "");
  rail.advice = domain.provider == "efa"
                    ? "EFA needs both hosts in one availability zone, and a security group that "
                      "allows all traffic in from itself and out to itself"
                    : "Check that " + domain.provider + " reaches that host, as with fi_pingpong";
  rail.numa_node = numa_node_of(info);
  if (info.nic != nullptr && info.nic->link_attr != nullptr) {
    rail.gbit_per_second = static_cast<double>(info.nic->link_attr->speed) / 1e9;
  }
  const bool needs_regions = (info.domain_attr->mr_mode & (FI_MR_LOCAL | FI_MR_ENDPOINT)) != 0;
  rail.locks_memory = !is_software(domain.provider);
  rail.stops_with_path = rail.takes_any_memory = !rail.locks_memory && !needs_regions;
  return rail;
}

// NOLINTBEGIN(concurrency-mt-unsafe): libfabric takes its settings only from the environment.
// Returns FI_PROVIDER. libfabric reads its variables at its first call.
std::string prepare_environment() {
  // Without this, EFA aborts a process that forks, unless the kernel and rdma-core are recent.
  setenv("FI_EFA_FORK_SAFE", "1", 0);
  // With huge pages in its buffers, the fork of a data loader can fail for lack of them.
  setenv("FI_EFA_USE_HUGE_PAGE", "0", 0);
  // Otherwise EFA goes around the card within a host, so a test there would not show its faults.
  setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 0);
  // Without this, tcp;ofi_rxm crashes if an endpoint is closed while a write has half arrived.
  setenv("FI_OFI_RXM_ENABLE_PASSTHRU", "1", 1);
  const char* const variable = std::getenv("FI_PROVIDER");
  std::string wanted = variable != nullptr ? variable : "";
  if (wanted.empty()) unsetenv("FI_PROVIDER");  // To libfabric, an empty list admits no provider.
  return wanted;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace bps::fabric

void bps_offer_rails(const bps::rdma::Request& request, bps::rdma::Offers& offers) {
  using namespace bps::fabric;
  const std::string wanted = prepare_environment();
  const std::shared_ptr<fi_info> found = list_domains();
  std::vector<const fi_info*> infos;
  std::vector<DomainInfo> domains;
  for (const fi_info* info = found.get(); info != nullptr; info = info->next) {
    // The verbs provider lists each port again by its GID, which says nothing of its IP address.
    if (info->ep_attr->max_msg_size < bps::kMaxPayload || info->addr_format == FI_SOCKADDR_IB)
      continue;
    infos.push_back(info);
    domains.push_back(summarise(*info));
  }
  for (const size_t index : choose_domains(domains, request, wanted, offers.left_out)) {
    const std::shared_ptr<const fi_info> attributes(found, infos[index]);
    const bps::rdma::RailInfo info = describe(*attributes, domains[index]);
    offers.usable.push_back({info, [=] { return open_rail(*attributes, info); }});
  }
}

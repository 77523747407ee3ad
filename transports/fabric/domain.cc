#include "transports/fabric/domain.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <system_error>

namespace bps::fabric {
namespace {

// Providers register a buffer of their own for each entry of a queue. On EFA, a packet that finds
// no receive is sent again only after a pause, which doubles up to a second.
constexpr size_t kQueueEntries = 1024;

}  // namespace

std::string text_of(ssize_t result) { return fi_strerror(static_cast<int>(-result)); }

// Below FI_ERRNO_OFFSET, libfabric's numbers are the system's.
void check(ssize_t result, const std::string& action) {
  if (result >= 0) return;
  if (-result >= FI_ERRNO_OFFSET) {
    throw std::runtime_error("it cannot " + action + ": " + text_of(result) + ".");
  }
  throw std::system_error(static_cast<int>(-result), std::generic_category(), "cannot " + action);
}

struct Domain::Registration final : rdma::Region {
  ~Registration() override { domain->keys_.erase(requested_key); }

  std::shared_ptr<Domain> domain;
  uint64_t requested_key = 0;
  Owned<fid_mr> region;
};

Domain::Domain(const fi_info& offered, rdma::RailInfo description)
    : info(std::move(description)), attributes(fi_dupinfo(&offered)) {
  if (attributes == nullptr) throw std::bad_alloc();
  attributes->rx_attr->size = std::min(kQueueEntries, attributes->rx_attr->size);
  attributes->tx_attr->size = std::min(kQueueEntries, attributes->tx_attr->size);
  fabric = create<fid_fabric>("the fabric of " + info.name, [&](auto out) {
    return fi_fabric(attributes->fabric_attr, out, nullptr);
  });
  domain = create<fid_domain>(
      info.name, [&](auto out) { return fi_domain(fabric.get(), attributes.get(), out, nullptr); });
}

std::unique_ptr<rdma::Region> Domain::register_memory(const Slab& slab, bool peers_write,
                                                      fid_ep* endpoint) {
  const uint64_t access = FI_SEND | FI_RECV | FI_WRITE | (peers_write ? FI_REMOTE_WRITE : 0);
  // Where the provider lets us choose, a key must not be open to guessing: it allows writes.
  const size_t key_bits = 8 * std::clamp<size_t>(attributes->domain_attr->mr_key_size, 2, 8);
  auto registration = std::make_unique<Registration>();
  registration->domain = shared_from_this();
  uint64_t& key = registration->requested_key;
  do {
    key = std::uniform_int_distribution<uint64_t>(0, ~uint64_t{0} >> (65 - key_bits))(entropy_);
  } while (!keys_.insert(key).second);
  registration->region = create<fid_mr>("a memory region", [&](auto out) {
    return fi_mr_reg(domain.get(), slab.base, slab.size, access, 0, key, 0, out, nullptr);
  });
  fid_mr* const region = registration->region.get();
  if (needs(FI_MR_ENDPOINT)) {
    check(fi_mr_bind(region, &endpoint->fid, 0), "bind a memory region");
    check(fi_mr_enable(region), "enable a memory region");
  }
  registration->key = fi_mr_key(region);
  if (!needs(FI_MR_VIRT_ADDR)) registration->origin = reinterpret_cast<uintptr_t>(slab.base);
  return registration;
}

void* Domain::descriptor_of(const rdma::Region* region) {
  if (region == nullptr) return nullptr;
  return fi_mr_desc(static_cast<const Registration*>(region)->region.get());
}

}  // namespace bps::fabric

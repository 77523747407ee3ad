// An open domain of libfabric, which is one port, and owners of the library's objects. The van's
// thread owns them.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <random>
#include <unordered_set>

#include "transports/rdma/rail.h"

namespace bps::fabric {

struct Closer {
  template <typename T>
  void operator()(T* object) const {
    fi_close(&object->fid);
  }
  void operator()(fi_info* info) const { fi_freeinfo(info); }
};

template <typename T>
using Owned = std::unique_ptr<T, Closer>;

// These two take what a call of the library has returned.
std::string text_of(ssize_t result);
void check(ssize_t result, const std::string& action);

template <typename T, typename Open>
Owned<T> create(const std::string& what, Open open) {
  T* created = nullptr;
  check(open(&created), "open " + what);
  return Owned<T>(created);
}

class Domain : public std::enable_shared_from_this<Domain> {
 public:
  Domain(const fi_info& offered, rdma::RailInfo description);

  // `endpoint` matters only to providers that bind their regions to one.
  std::unique_ptr<rdma::Region> register_memory(const Slab& slab, bool peers_write,
                                                fid_ep* endpoint);
  static void* descriptor_of(const rdma::Region* region);
  bool needs(int mode) const { return (attributes->domain_attr->mr_mode & mode) != 0; }

  const rdma::RailInfo info;
  Owned<fi_info> attributes;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;

 private:
  struct Registration;

  std::random_device entropy_;
  std::unordered_set<uint64_t> keys_;  // Those that are in use.
};

}  // namespace bps::fabric

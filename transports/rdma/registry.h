// The slabs that an RDMA van has registered, each once with every rail. The van's thread owns it.
#pragma once

#include <unordered_map>

#include "transports/rdma/rail.h"

namespace bps::rdma {

class Registry {
 public:
  // Throws std::system_error, and then keeps nothing. The slab must outlive the registry.
  void add(const Rails& rails, const Slab& slab, bool peers_write);
  void remove(const Slab& slab);
  const Region* find(const Buffer& buffer, size_t rail) const;  // Null if it is not registered.
  size_t bytes() const { return bytes_; }

 private:
  std::unordered_map<const Slab*, std::vector<std::unique_ptr<Region>>> regions_;
  size_t bytes_ = 0;
};

// How many bytes this process may lock, which is what registration does.
size_t lockable_bytes();

// Words a device's refusal in full sentences. If memory is short, it adds this process's limit.
std::string explain(const std::exception& error);

}  // namespace bps::rdma

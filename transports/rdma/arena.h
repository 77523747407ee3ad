// An allocator of registered memory for one purpose. It starts with the least that can work, and
// grows with demand up to its limit, or until the system refuses. The van's thread owns it.
#pragma once

#include <functional>
#include <vector>

#include "transports/van.h"

namespace bps::rdma {

class Arena {
 public:
  struct Shape {
    size_t unit;         // Buffers take whole units.
    size_t least_units;  // The smallest size of a segment, in units. At most 64.
    // Whether users may keep buffers for long. If so, the first segment is a reserve, and is used
    // last.
    bool lends;
    size_t limit;  // Bytes in all.
  };
  using RegisterSlab = std::function<void(const Slab&)>;  // Throws std::system_error.
  using Refused = std::function<void(const std::exception&)>;

  // Throws if the first segment cannot be had.
  Arena(const Shape& shape, RegisterSlab register_slab, Refused refused);

  // Returns an empty buffer if there is no room. A buffer may outlive the arena.
  Buffer take(size_t size);
  // Whether the buffer may be kept for any time without starving the arena's other users.
  bool can_spare(const Buffer& buffer) const;
  size_t limit() const { return shape_.limit; }

 private:
  class Segment;

  void add_segment(size_t units);
  bool grow();

  Shape shape_;
  RegisterSlab register_slab_;
  Refused refused_;
  std::vector<std::shared_ptr<Segment>> segments_;
  size_t bytes_ = 0;
};

}  // namespace bps::rdma

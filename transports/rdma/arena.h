// Registered memory for one purpose. It starts as small as can work, and grows with demand up to
// its limit, or until the system refuses.
#pragma once

#include <functional>
#include <vector>

#include "transports/van.h"

namespace bps::rdma {

class Arena {
 public:
  struct Shape {
    size_t unit;         // Buffers take whole units.
    size_t least_units;  // In a segment. At most 64.
    bool lends;    // Its buffers may be kept, so the first segment is used only as a last resort.
    size_t limit;  // Bytes in all.
  };
  using Enroll = std::function<void(const Slab&)>;  // Throws std::system_error.
  using Refused = std::function<void(const std::exception&)>;

  // Throws if the first segment cannot be had.
  Arena(const Shape& shape, Enroll enroll, Refused refused);

  Buffer take(size_t size);  // Empty if there is no room. It may outlive the arena.
  // Whether the buffer may be kept for any time without starving the arena's other users.
  bool can_spare(const Buffer& buffer) const;
  size_t limit() const { return shape_.limit; }

 private:
  class Segment;

  void add_segment(size_t units);
  bool grow();

  Shape shape_;
  Enroll enroll_;
  Refused refused_;
  std::vector<std::shared_ptr<Segment>> segments_;
  size_t bytes_ = 0;
};

}  // namespace bps::rdma

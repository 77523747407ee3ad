// An allocator of registered memory for one purpose. It starts with the least that can work, and
// grows with demand up to its limit, or until the system refuses. The van's thread owns it.
#pragma once

#include <memory>
#include <vector>

#include "transports/van.h"

namespace bps::rdma {

constexpr size_t kPayloadUnit = size_t{32} << 10;

class Arena {
 public:
  struct Shape {
    size_t unit;         // Buffers take whole units.
    size_t least_units;  // The smallest size of a segment, in units. At most 64.
    // Whether peers write here, and users may keep buffers for long. If so, the first segment is a
    // reserve, and is used last.
    bool lends;
    size_t limit;  // Bytes in all.

    static Shape for_payloads(size_t limit, bool lends) {
      return {kPayloadUnit, kMaxPayload / kPayloadUnit, lends, limit};
    }
  };

  class Registrar {
   public:
    virtual ~Registrar() = default;
    virtual void add(const Slab& slab, bool peers_write) = 0;  // Throws std::system_error.
    virtual void remove(const Slab& slab) = 0;
    virtual void on_refused(const std::exception& error) = 0;  // The arena stays smaller.
  };

  // Throws if the first segment cannot be had.
  Arena(const Shape& shape, Registrar& registrar);

  // Returns an empty buffer if there is no room. A buffer may outlive the arena.
  Buffer take(size_t size);
  // Whether the buffer may be kept for any time without starving the arena's other users.
  bool can_spare(const Buffer& buffer) const;
  size_t limit() const { return shape_.limit + stranded_bytes_; }
  void grow_to(size_t bytes);  // As far as the limit allows.

  // Says how many bytes a device may never give back. The limit rises by as many.
  void set_stranded(size_t bytes) { stranded_bytes_ = bytes; }
  // Gives up a buffer that a peer may write into at any later time. Its whole segment goes out of
  // use. Once that is empty, its key is revoked and its pages are freed, but its addresses are not.
  void write_off(const Buffer& buffer);

 private:
  class Segment;

  std::shared_ptr<Segment> make_segment(size_t units);
  bool grow();
  void tidy_up();

  Shape shape_;
  Registrar& registrar_;
  std::shared_ptr<Segment> reserve_;  // Null in an arena that does not lend, and once written off.
  std::vector<std::shared_ptr<Segment>> segments_;
  size_t bytes_ = 0;
  size_t stranded_bytes_ = 0;
  std::vector<std::shared_ptr<Segment>> retired_;  // Written off, and still registered.
  std::vector<std::shared_ptr<Segment>> emptied_;
};

}  // namespace bps::rdma

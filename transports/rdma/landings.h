// The memory that one van's peers have been told to write into. Each *landing* takes one payload,
// and is known by the id that the write will report. The van's thread owns them.
#pragma once

#include <deque>

#include "transports/rdma/arena.h"
#include "transports/rdma/rail.h"

namespace bps::rdma {

struct Landing {
  enum class State : uint8_t { kClosed, kExpected, kLanded, kQuarantined };

  uint32_t link = 0;
  uint32_t path = 0;  // Of that link.
  Buffer buffer = {};
  std::unique_ptr<Region> own_region = nullptr;  // Set if the buffer is registered for this alone.
  State state = State::kExpected;
  uint32_t id = 0;
};

class Landings {
 public:
  Landings(size_t limit, Arena::Registrar& registrar);

  // Returns memory for a payload that has been announced, or an empty buffer while that is short.
  Buffer take(size_t size);
  // The same for a *standing* grant, whose payload may never come. A link's standing grants may
  // take a quarter of the limit, divided by the number of links.
  Buffer take_standing(size_t size);
  void end_standing(size_t size) { standing_bytes_ -= size; }
  size_t standing_limit() const { return arena_.limit() / 4; }

  uint32_t open(Landing landing);  // Returns its id.
  const Landing& operator[](uint32_t id) const { return landings_[id % kMaxLandings]; }
  // Returns the landing if a link has been waiting for that write, and else null.
  const Landing* on_landed(uint32_t id);
  Buffer close(uint32_t id);
  size_t expected() const { return expected_; }
  // Whether the receiver may keep a landed payload where it is.
  bool can_spare(const Buffer& buffer) const { return arena_.can_spare(buffer); }
  void grow_to(size_t bytes) { arena_.grow_to(bytes); }

  // Closes a landing whose link has ended, although its write may still come. The memory is not
  // used again before it has. If too much is waiting like that, the oldest is written off.
  void quarantine(uint32_t id);

 private:
  // An id is an index, and above it a serial number, by which a stray write finds nothing.
  static constexpr uint32_t kMaxLandings = 1 << 20;

  void stop_expecting(Landing& landing, Landing::State next);
  void shrink_quarantine_to(size_t bytes);

  Arena arena_;
  std::deque<Landing> landings_;
  std::deque<uint32_t> closed_;  // Indices. The one that was closed first is used next.
  size_t expected_ = 0;
  size_t expected_bytes_ = 0;        // In the arena.
  size_t standing_bytes_ = 0;        // Of all links.
  std::deque<uint32_t> quarantine_;  // Oldest first.
  size_t quarantined_bytes_ = 0;
};

}  // namespace bps::rdma

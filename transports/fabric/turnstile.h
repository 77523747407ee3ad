// Lets only one end of a path into the provider `shm` at a time. The van's thread owns it.
//
// That provider spins on locks in the two ends' shared memory, and holds one for each whole copy.
// If a peer died or froze with such a lock, the next call here would never return. The turnstile is
// a lock around all calls, for which nobody waits. So the path just stands still, until its link
// is given up.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace bps::fabric {

class Turnstile {
 public:
  Turnstile();
  Turnstile(const Turnstile&) = delete;
  Turnstile& operator=(const Turnstile&) = delete;
  // Closes it for good, since the peer's provider reads this end's buffers, which are about to go.
  ~Turnstile() { state_->fetch_or(kClosed); }

  int id() const { return id_; }
  // Each end makes a turnstile, and calls this with the other's id. Both then use the same one.
  void join(int other_id);

  bool enter() {
    uint32_t free = 0;
    return state_->load(std::memory_order_relaxed) == 0 &&
           state_->compare_exchange_strong(free, kTaken);
  }
  // Returns false if the peer has closed it meanwhile. What has just arrived may then be garbage.
  bool leave() { return (state_->fetch_and(~kTaken) & kClosed) == 0; }

 private:
  static constexpr uint32_t kTaken = 1;
  static constexpr uint32_t kClosed = 2;

  struct Detacher {
    void operator()(std::atomic<uint32_t>* state) const;
  };

  void attach(int id);

  int id_;  // Of a System V segment, which goes away with its last user.
  std::unique_ptr<std::atomic<uint32_t>, Detacher> state_;
};

}  // namespace bps::fabric

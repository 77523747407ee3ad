#include "transports/fabric/turnstile.h"

#include <sys/shm.h>

#include <cerrno>
#include <system_error>

namespace bps::fabric {

void Turnstile::Detacher::operator()(std::atomic<uint32_t>* state) const { shmdt(state); }

// Linux lets the peer attach a segment that is marked for removal.
Turnstile::Turnstile() : id_(shmget(IPC_PRIVATE, sizeof(uint32_t), 0600)) {
  if (id_ < 0) throw std::system_error(errno, std::generic_category(), "cannot create a lock");
  attach(id_);
  shmctl(id_, IPC_RMID, nullptr);
}

void Turnstile::join(int other_id) {
  if (other_id < id_) attach(id_ = other_id);
}

void Turnstile::attach(int id) {
  void* const address = shmat(id, nullptr, 0);
  if (reinterpret_cast<intptr_t>(address) == -1) {
    throw std::system_error(errno, std::generic_category(), "cannot share a lock with its peer");
  }
  state_.reset(static_cast<std::atomic<uint32_t>*>(address));
}

}  // namespace bps::fabric

#include "ps_core/member.h"

namespace bps {

std::string Member::name() const {
  std::string role;
  if (is_server) {
    role = rank < 0 ? "a server" : "server " + std::to_string(rank);
  } else if (rank >= 0) {
    role = "worker rank " + std::to_string(rank);
  } else {
    role = "local rank " + std::to_string(local_rank) + " of " +
           (worker_id < 0 ? "a worker" : "worker " + std::to_string(worker_id));
  }
  return role + " (" + place + ")";
}

}  // namespace bps

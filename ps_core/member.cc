#include "ps_core/member.h"

#include <algorithm>
#include <map>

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
  return location.empty() ? role : role + " (" + location + ")";
}

std::string Member::host(bool shared_memory) const {
  if (shared_memory) return machine;
  return is_server ? process : machine + "/" + std::to_string(worker_id);
}

bool each_has_a_cpu(const std::vector<Member>& members) {
  std::map<uint32_t, uint32_t> sharers;
  for (const Member& member : members) ++sharers[member.first_cpu];
  return std::all_of(members.begin(), members.end(), [&](const Member& member) {
    return sharers[member.first_cpu] <= member.cpus;
  });
}

}  // namespace bps

// What a process tells the others about itself, and the terms that all of them must share.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

struct Terms {
  uint32_t workers = 1;
  uint32_t servers = 0;
  std::string van = "tcp";
  bool shared_memory = true;  // Between different workers and servers on one machine.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.workers, self.servers, self.van, self.shared_memory);
  }
};

struct LaneAddress {
  std::string network;  // Empty in a job on one machine.
  std::string local;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.network, self.local);
  }
};

struct Member {
  bool is_server = false;
  int32_t worker_id = -1;  // The scheduler fills in these two where they are -1.
  int32_t rank = -1;       // For a server, its number among the servers.
  uint32_t local_rank = 0;
  uint32_t local_size = 1;
  std::string launch;   // The same for all ranks of one worker.
  std::string machine;  // The same for processes that can share memory.
  std::string place;    // Host name and address, for messages.
  std::vector<LaneAddress> lanes;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.is_server, self.worker_id, self.rank, self.local_rank, self.local_size,
                    self.launch, self.machine, self.place, self.lanes);
  }

  std::string name() const;  // Such as "worker rank 3 (host3, 198.18.0.4)".
};

// Ranks in order, then servers.
struct Roster {
  uint64_t job = 0;
  std::vector<Member> members;
};

}  // namespace bps

// What a process tells the others about itself, and the terms that all of them must share.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

constexpr uint32_t kMaxLocalSize = 4096;
constexpr uint32_t kMaxLanes = 64;
constexpr uint32_t kMaxStripes = 1 << 16;  // A host's ranks times their lanes.

struct Terms {
  uint32_t workers = 1;
  uint32_t servers = 0;
  std::string van = "tcp";
  bool shared_memory = true;  // Between different workers and servers on one machine.
  uint32_t min_ranks = 0;     // Unless it is 0, the job is elastic.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.workers, self.servers, self.van, self.shared_memory, self.min_ranks);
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
  std::string process;  // The same in each generation that this process joins.
  std::vector<LaneAddress> lanes = {};
  bool is_latecomer = false;   // The scheduler sets these two. An elastic job took it in later.
  uint16_t epoch = 0;          // Of a server: how many replacements there were, up to this one.
  std::string interface = {};  // That has its address, for messages.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.is_server, self.worker_id, self.rank, self.local_rank, self.local_size,
                    self.launch, self.machine, self.place, self.process, self.lanes,
                    self.is_latecomer, self.epoch, self.interface);
  }

  std::string name() const;  // Such as "worker rank 3 (host3, 198.18.0.4)".
};

// Ranks in order, then servers. A job has a new one in each generation.
struct Roster {
  uint64_t job = 0;
  std::vector<Member> members;
  uint32_t generation = 0;
};

// What happens to a server's seat in the roster. Every lane hears of these in the same order.
struct ServerChange {
  enum Kind : uint8_t {
    kLost,
    kReplaced,
    kLinked,  // Every lane has reached the replacement.
  };
  Kind kind = kLost;
  uint32_t seat = 0;
  Member server;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.seat, self.server);
  }
};

// A lane's word that it cannot reach a peer. The fault may be at either end, or between them.
struct BrokenLink {
  uint32_t seat = 0;
  uint16_t epoch = 0;
  bool has_worked = false;
  std::string address;
  std::string reason;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.seat, self.epoch, self.has_worked, self.address, self.reason);
  }
};

}  // namespace bps

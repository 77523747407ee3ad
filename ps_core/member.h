// The description of a job and of its members, as it travels between them and the scheduler. A
// member is a rank or a server. These are plain values, which any thread may copy.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

constexpr uint32_t kMaxLocalSize = 4096;
constexpr uint32_t kMaxIoThreads = 64;
constexpr uint32_t kMaxStripes = 1 << 16;  // The limit on a host's ranks x I/O threads of each.

// The settings on which all roles of a job must agree.
struct JobConfig {
  uint32_t workers = 1;
  uint32_t servers = 0;
  std::string van = "tcp";
  bool shared_memory = true;  // Whether different workers and servers on one machine share memory.
  uint32_t min_ranks = 0;     // The job is elastic if this is not 0.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.workers, self.servers, self.van, self.shared_memory, self.min_ranks);
  }
};

// Where one I/O thread listens.
struct EndpointAddress {
  std::string network;  // Empty in a job on one machine.
  std::string local;    // For shared memory.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.network, self.local);
  }
};

struct Member {
  bool is_server = false;
  int32_t worker_id = -1;  // If this or `rank` is -1, the scheduler assigns it.
  int32_t rank = -1;       // For a server, its number among the servers.
  uint32_t local_rank = 0;
  uint32_t local_size = 1;
  std::string launch;    // An id that all ranks of one worker share.
  std::string machine;   // An id of the processes that can share memory.
  std::string location;  // The host's name and address, for messages.
  std::string process;   // An id that this process keeps through all generations.
  std::vector<EndpointAddress> addresses = {};  // One for each I/O thread.
  // Set by the scheduler, if an elastic job took this rank in after its start.
  bool is_latecomer = false;
  // Set by the scheduler. It is n for the generation's n-th replacement of a server, and otherwise
  // 0.
  uint16_t server_version = 0;
  std::string interface = {};  // The network interface that has the address, for messages.
  // The lowest CPU that it may run on, and the number of those CPUs. That number is 0 if a quota
  // grants less than one CPU for each rank of the worker.
  uint32_t first_cpu = 0;
  uint32_t cpus = 0;
  std::string deputy = {};  // Where its process's deputy listens. Empty in a job on one machine.
  // The library with which it can reduce among its host's ranks, or nothing. Only Python reads it.
  std::string local_stage = {};

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.is_server, self.worker_id, self.rank, self.local_rank, self.local_size,
                    self.launch, self.machine, self.location, self.process, self.addresses,
                    self.is_latecomer, self.server_version, self.interface, self.first_cpu,
                    self.cpus, self.deputy, self.local_stage);
  }

  std::string name() const;  // Such as "worker rank 3 (host3, 198.18.0.4)".
  // Its place in the roster of a generation with so many ranks.
  uint32_t roster_index(size_t ranks) const {
    return static_cast<uint32_t>(is_server ? ranks : 0) + static_cast<uint32_t>(rank);
  }
  // An id of the members that share memory, given JobConfig::shared_memory.
  std::string host(bool shared_memory) const;
};

// Whether all these members of one machine can run at the same time. Launchers give their ranks
// either the same CPUs or separate ones, so members with the same first CPU count as sharing all.
bool each_has_a_cpu(const std::vector<Member>& members);

// The members of one generation: the ranks in order, and then the servers.
struct Roster {
  uint64_t job = 0;  // A random id, new in each generation.
  std::vector<Member> members;
  uint32_t generation = 0;
};

// A change of the server at one roster index. Every I/O thread gets these in the same order.
struct ServerChange {
  enum Kind : uint8_t {
    kLost,
    kReplaced,
    kLinked,  // Every I/O thread has a link to the replacement.
  };
  Kind kind = kLost;
  uint32_t roster_index = 0;
  Member server;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.roster_index, self.server);
  }
};

// What the scheduler tells the ranks of a process that can hold tables.
struct HolderNews {
  enum State : uint8_t {
    kServing,
    kLeaving,  // It has been asked to stop, so its rows should move.
    kLost,
  };
  State state = kServing;
  bool is_server = false;
  std::string process;
  std::string name;
  std::string host;                        // As from Member::host().
  std::vector<EndpointAddress> addresses;  // One for each thread.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.state, self.is_server, self.process, self.name, self.host, self.addresses);
  }
};

// An I/O thread's report that it cannot reach a peer. The fault may be at either end, or between
// them. The index, version and address are the peer's.
struct BrokenLink {
  uint32_t roster_index = 0;
  uint16_t server_version = 0;
  bool has_worked = false;  // False if the link was never up.
  std::string address;
  std::string reason;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.roster_index, self.server_version, self.has_worked, self.address,
                    self.reason);
  }
};

}  // namespace bps

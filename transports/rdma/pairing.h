// Chooses which ports of two hosts carry a link.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps::rdma {

// One end's view of one of its rails.
struct Port {
  std::string name;
  std::string kind;
  std::string network;
  bool far = false;    // On another NUMA node than the thread.
  uint32_t paths = 0;  // How many paths the van has on it already.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.name, self.kind, self.network, self.far, self.paths);
  }
};

struct Pair {
  uint32_t ours;
  uint32_t theirs;
};

constexpr size_t kMaxPaths = 8;

// Pairs ports that are alike, since that is how hosts are cabled: by network, else by name, else by
// index. The best pair comes first, and `rotation` decides between equals. The result is empty if
// no two ports are of one kind.
//
// A van's first links get every pair, so that a few links fill all ports. Later links get one pair
// each, since a card caches the state of only so many connections.
std::vector<Pair> pair_ports(const std::vector<Port>& ours, const std::vector<Port>& theirs,
                             uint32_t rotation);

}  // namespace bps::rdma

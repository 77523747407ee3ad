// Chooses which ports of two vans carry a link.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps::rdma {

struct Port {
  std::string name;
  std::string kind;
  std::string network;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.name, self.kind, self.network);
  }
};

// What one end of a new link says of its van.
struct LinkEnd {
  std::vector<Port> ports;
  uint32_t links = 0;  // How many the van has.
  uint32_t turn = 0;   // It rises by one from each of the van's links to the next.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.ports, self.links, self.turn);
  }
};

struct Pair {
  uint32_t ours;
  uint32_t theirs;

  bool operator==(const Pair& other) const { return ours == other.ours && theirs == other.theirs; }
};

constexpr size_t kMaxPairs = 15;

// Returns pairs that load the ports of both ends evenly. The result is empty if no two ports are of
// one kind.
//
// A port pairs only within its network, if the other end has a port there. Otherwise ends with
// equally many ports pair them by position, since that is how hosts are cabled.
//
// A van's first links use all of its ports. Later links take one port each, in turn, since a card
// caches the state of only so many connections.
std::vector<Pair> pair_ports(const LinkEnd& ours, const LinkEnd& theirs);

}  // namespace bps::rdma

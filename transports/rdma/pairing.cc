#include "transports/rdma/pairing.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "transports/erase_where.h"

namespace bps::rdma {
namespace {

// With so many links for each port, one link more or less changes a port's load by under a tenth.
constexpr size_t kPlentyOfLinks = 12;
constexpr size_t kMaxPortsOfLink = 8;

using Side = uint32_t Pair::*;

// The pairs whose ports are the best match for each other that either of them has.
std::vector<Pair> fitting_pairs(const std::vector<Port>& ours, const std::vector<Port>& theirs) {
  const auto likeness = [&](const Pair& pair) {
    if (ours[pair.ours].network == theirs[pair.theirs].network) return 2;
    return ours.size() == theirs.size() && pair.ours == pair.theirs ? 1 : 0;
  };
  std::vector<Pair> pairs;
  std::vector<int> our_best(ours.size()), their_best(theirs.size());
  for (uint32_t i = 0; i < ours.size(); ++i) {
    for (uint32_t j = 0; j < theirs.size(); ++j) {
      if (ours[i].kind != theirs[j].kind) continue;
      pairs.push_back({i, j});
      our_best[i] = std::max(our_best[i], likeness({i, j}));
      their_best[j] = std::max(their_best[j], likeness({i, j}));
    }
  }
  const auto is_outdone = [&](const Pair& pair) {
    return likeness(pair) < std::max(our_best[pair.ours], their_best[pair.theirs]);
  };
  erase_where(pairs, is_outdone);
  return pairs;
}

size_t uses(const std::vector<Pair>& pairs, Side side, uint32_t port) {
  return static_cast<size_t>(std::count_if(pairs.begin(), pairs.end(),
                                           [&](const Pair& pair) { return pair.*side == port; }));
}

// The ports on which one end wants this link.
std::vector<uint32_t> wanted_ports(const LinkEnd& end, const std::vector<Pair>& fitting,
                                   Side side) {
  std::vector<uint32_t> ports;
  for (uint32_t port = 0; port < end.ports.size(); ++port) {
    if (uses(fitting, side, port) != 0) ports.push_back(port);
  }
  const size_t count =
      end.links > kPlentyOfLinks * ports.size() ? 1 : std::min(ports.size(), kMaxPortsOfLink);
  const size_t first = (count < ports.size() ? count : 1) * end.turn % ports.size();
  std::rotate(ports.begin(), ports.begin() + static_cast<std::ptrdiff_t>(first), ports.end());
  ports.resize(count);
  return ports;
}

}  // namespace

std::vector<Pair> pair_ports(const LinkEnd& ours, const LinkEnd& theirs) {
  const std::vector<Pair> fitting = fitting_pairs(ours.ports, theirs.ports);
  if (fitting.empty()) return {};
  const std::vector<uint32_t> our_ports = wanted_ports(ours, fitting, &Pair::ours);
  const std::vector<uint32_t> their_ports = wanted_ports(theirs, fitting, &Pair::theirs);
  // With a common multiple, all ports of an end get equally many paths.
  size_t paths = std::lcm(our_ports.size(), their_ports.size());
  if (paths > kMaxPairs) paths = std::max(our_ports.size(), their_ports.size());

  std::vector<Pair> pairs;
  const auto cover = [&](Side own, const std::vector<uint32_t>& ports, Side other,
                         const std::vector<uint32_t>& partners) {
    const auto cost = [&](const Pair& pair) {
      const auto place = std::find(partners.begin(), partners.end(), pair.*other);
      return std::tuple(place == partners.end(), uses(pairs, other, pair.*other),
                        pair.ours != pair.theirs, place);
    };
    for (size_t i = 0; i < paths / ports.size() * ports.size(); ++i) {
      const uint32_t port = ports[i % ports.size()];
      if (uses(pairs, own, port) > i / ports.size()) continue;
      const Pair* best = nullptr;
      for (const Pair& pair : fitting) {
        if (pair.*own != port || std::count(pairs.begin(), pairs.end(), pair) != 0) continue;
        if (best == nullptr || cost(pair) < cost(*best)) best = &pair;
      }
      if (best != nullptr && pairs.size() < kMaxPairs) pairs.push_back(*best);
    }
  };
  cover(&Pair::ours, our_ports, &Pair::theirs, their_ports);
  cover(&Pair::theirs, their_ports, &Pair::ours, our_ports);
  return pairs;
}

}  // namespace bps::rdma

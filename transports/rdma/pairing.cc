#include "transports/rdma/pairing.h"

#include <algorithm>

namespace bps::rdma {
namespace {

constexpr uint64_t kPlentyOfPaths = 64;

bool has_plenty(const std::vector<Port>& ports) {
  uint64_t paths = 0;
  for (const Port& port : ports) paths += port.paths;
  return paths >= kPlentyOfPaths;
}

}  // namespace

std::vector<Pair> pair_ports(const std::vector<Port>& ours, const std::vector<Port>& theirs,
                             uint32_t rotation) {
  const auto likeness = [&](const Pair& pair) {
    const Port &a = ours[pair.ours], &b = theirs[pair.theirs];
    return std::tuple(!a.network.empty() && a.network == b.network, a.name == b.name,
                      pair.ours == pair.theirs);
  };
  const auto cost = [&](const Pair& pair) {
    const Port &a = ours[pair.ours], &b = theirs[pair.theirs];
    const uint64_t distance = 1U + a.far + b.far;
    return std::tuple((uint64_t{a.paths} + b.paths + 1) * distance,
                      (pair.ours + uint64_t{rotation}) % ours.size());
  };

  std::vector<Pair> candidates;
  for (uint32_t i = 0; i < ours.size(); ++i) {
    for (uint32_t j = 0; j < theirs.size(); ++j) {
      if (ours[i].kind == theirs[j].kind) candidates.push_back({i, j});
    }
  }
  std::sort(candidates.begin(), candidates.end(), [&](const Pair& a, const Pair& b) {
    return std::tuple(likeness(b), cost(a)) < std::tuple(likeness(a), cost(b));
  });
  std::vector<Pair> pairs;
  for (const Pair& pair : candidates) {
    const auto clashes = [&](const Pair& other) {
      return other.ours == pair.ours || other.theirs == pair.theirs;
    };
    if (std::none_of(pairs.begin(), pairs.end(), clashes)) pairs.push_back(pair);
  }
  std::sort(pairs.begin(), pairs.end(),
            [&](const Pair& a, const Pair& b) { return cost(a) < cost(b); });
  pairs.resize(std::min(pairs.size(), has_plenty(ours) || has_plenty(theirs) ? 1 : kMaxPaths));
  return pairs;
}

}  // namespace bps::rdma

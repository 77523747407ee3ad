#include "ps_core/data/layout.h"

#include <algorithm>
#include <cmath>

namespace bps {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr size_t kMostPartitionsInRound = 4;
// A tensor is not cut finer than this just to reach every site.
constexpr size_t kSmallestWorthwhile = 4096;

}  // namespace

// With n hosts and spare links worth k hosts' links, D = n² + kn - 2k. A host takes (n - k) / D
// and a spare link 2(n - 1) / D (Jiang et al., OSDI 2020). A group on some of the hosts counts on
// that part of each spare, since the other hosts' groups are likely to be at work too.
std::vector<double> shares_of_sum(const Topology& topology, const std::vector<uint32_t>& hosts,
                                  const std::vector<uint8_t>& speeds) {
  const size_t first_spare = topology.hosts();
  const auto n = static_cast<double>(hosts.size());
  std::vector<double> shares(topology.sites().size());
  double k = 0;
  for (size_t site = first_spare; site < shares.size() && hosts.size() > 1; ++site) {
    const double speed = speeds.empty() ? 1 : speeds[site - first_spare] / double{kFullSpeed};
    shares[site] = topology.sites()[site].link_share * speed * (n / topology.hosts());
    k += shares[site];
  }
  const bool spares_suffice = k > n - 1e-6;
  const double d = n * n + k * n - 2 * k;
  for (const uint32_t host : hosts) shares[host] = spares_suffice ? 0 : (n - k) / d;
  for (size_t site = first_spare; site < shares.size(); ++site) {
    shares[site] *= spares_suffice ? 1 / k : 2 * (n - 1) / d;
  }
  return shares;
}

Layout::Layout(size_t bytes, const std::vector<double>& shares, uint64_t id, uint32_t chunk_bytes,
               size_t alignment)
    : bytes_(bytes), id_(id), alignment_(alignment) {
  const auto serving = static_cast<size_t>(
      std::count_if(shares.begin(), shares.end(), [](double share) { return share > 0; }));
  if (bytes_ < serving * kSmallestWorthwhile) {
    seat_a_sample(shares, bytes_ / kSmallestWorthwhile + 1);
    return;
  }
  seat_by_share(shares);
  count_rounds(*std::max_element(shares.begin(), shares.end()), chunk_bytes);
}

Layout::Layout(size_t bytes, uint32_t only_site, uint64_t id, uint32_t chunk_bytes)
    : bytes_(bytes), id_(id), seats_{{only_site, 0}} {
  if (bytes_ != 0) count_rounds(1, chunk_bytes);
}

Layout Layout::of_partitions(size_t bytes, const std::vector<double>& shares, uint64_t id,
                             size_t partition_bytes) {
  Layout layout(0, 0, id, 0);
  layout.bytes_ = bytes;
  layout.partition_bytes_ = partition_bytes;
  layout.seats_.clear();
  layout.seat_by_share(shares);
  return layout;
}

size_t Layout::chunks() const {
  if (partition_bytes_ == 0) return rounds_ * seats_.size();
  return (bytes_ + partition_bytes_ - 1) / partition_bytes_;
}

size_t Layout::round_bytes() const {
  if (partition_bytes_ == 0) return bytes_ / rounds_;
  return partition_bytes_ * std::min(seats_.size(), kMostPartitionsInRound);
}

// Rounding to the alignment must not push a chunk past the plan's size.
void Layout::count_rounds(double largest_share, uint32_t chunk_bytes) {
  const auto room = static_cast<double>(chunk_bytes - 2 * alignment_);
  rounds_ = static_cast<size_t>(std::ceil(static_cast<double>(bytes_) * largest_share / room));
}

void Layout::seat_by_share(const std::vector<double>& shares) {
  double start = 0;
  for (uint32_t site = 0; site < shares.size(); ++site) {
    if (shares[site] > 0) seats_.push_back({site, static_cast<uint32_t>(start * kWhole)});
    start += shares[site];
  }
}

// Equal chunks for a few sites. Over many operations, each site gets its share.
void Layout::seat_a_sample(const std::vector<double>& shares, size_t count) {
  const double phase = std::ldexp(static_cast<double>(id_ * kGoldenRatio >> 44), -20);
  uint32_t site = 0;
  double covered = shares[0];
  for (size_t i = 0; i < count; ++i) {
    const double point = (static_cast<double>(i) + phase) / static_cast<double>(count);
    while (covered <= point && site + 1 < shares.size()) covered += shares[++site];
    seats_.push_back({site, static_cast<uint32_t>(i * kWhole / count)});
  }
}

size_t Layout::start_of(size_t index) const {
  if (index == chunks()) return bytes_;
  __extension__ using Wide = unsigned __int128;
  const Wide position = Wide{index / seats_.size()} * kWhole + seats_[index % seats_.size()].start;
  const auto start = static_cast<size_t>(position * bytes_ / kWhole / rounds_);
  return start - start % alignment_;
}

Chunk Layout::chunk(size_t index) const {
  if (partition_bytes_ != 0) {  // Steps of the golden ratio give any few in a row their shares.
    const uint64_t point = (id_ + index * kGoldenRatio) / (~uint64_t{0} / kWhole + 1);
    const auto after = std::partition_point(seats_.begin(), seats_.end(),
                                            [&](const Seat& seat) { return seat.start <= point; });
    const size_t offset = index * partition_bytes_;
    return {offset, std::min(partition_bytes_, bytes_ - offset), std::prev(after)->site,
            id_ + index};
  }
  const size_t offset = start_of(index);
  const size_t seat = index % seats_.size();
  return {offset, start_of(index + 1) - offset, seats_[seat].site,
          id_ + index / seats_.size() + seat};
}

}  // namespace bps

#include "ps_core/schedule/layout.h"

#include <algorithm>
#include <cmath>

namespace bps {
namespace {

// 2^64 / the golden ratio. Any few consecutive multiples of it are spread evenly over 0 to 2^64.
constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr size_t kMaxPartitionsInRound = 4;
// A tensor is not cut into chunks smaller than this only to give every site a chunk.
constexpr size_t kMinWorthwhileChunk = 4096;

}  // namespace

uint8_t speed_of_site(const Topology& topology, const std::vector<uint8_t>& speeds, size_t site) {
  return speeds.empty() || site < topology.hosts() ? kFullSpeed : speeds[site - topology.hosts()];
}

// Let n be the number of hosts, and let the spares' links together be worth k hosts' links. With
// D = n² + kn - 2k, the shares are (Jiang et al., OSDI 2020):
//
//   a host                 (n - k) / D
//   a whole spare link     2(n - 1) / D
//
// If k >= n, the spares sum everything. A group on 2 of 8 hosts plans with a quarter of each
// spare's link, because groups on the other hosts are likely to be running too.
std::vector<double> shares_of_sum(const Topology& topology, const std::vector<uint32_t>& hosts,
                                  const std::vector<uint8_t>& speeds) {
  const size_t first_spare = topology.hosts();
  const auto n = static_cast<double>(hosts.size());
  std::vector<double> shares(topology.sites().size());
  double k = 0;
  for (size_t site = first_spare; site < shares.size() && hosts.size() > 1; ++site) {
    const double speed = speed_of_site(topology, speeds, site) / double{kFullSpeed};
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
  const auto summing_sites = static_cast<size_t>(
      std::count_if(shares.begin(), shares.end(), [](double share) { return share > 0; }));
  if (bytes_ < summing_sites * kMinWorthwhileChunk) {
    divide_among_a_few(shares, bytes_ / kMinWorthwhileChunk + 1);
    return;
  }
  divide_by_share(shares);
  count_rounds(*std::max_element(shares.begin(), shares.end()), chunk_bytes);
}

Layout::Layout(size_t bytes, uint32_t only_site, uint64_t id, uint32_t chunk_bytes)
    : bytes_(bytes), id_(id), portions_{{only_site, 0}} {
  if (bytes_ != 0) count_rounds(1, chunk_bytes);
}

Layout Layout::of_partitions(size_t bytes, const std::vector<double>& shares, uint64_t id,
                             size_t partition_bytes) {
  Layout layout(0, 0, id, 0);
  layout.bytes_ = bytes;
  layout.partition_bytes_ = partition_bytes;
  layout.portions_.clear();
  layout.divide_by_share(shares);
  return layout;
}

size_t Layout::chunks() const {
  if (partition_bytes_ == 0) return rounds_ * portions_.size();
  return (bytes_ + partition_bytes_ - 1) / partition_bytes_;
}

size_t Layout::round_bytes() const {
  if (partition_bytes_ == 0) return bytes_ / rounds_;
  return partition_bytes_ * std::min(portions_.size(), kMaxPartitionsInRound);
}

// Both ends of a chunk are rounded to the alignment. That must not make it exceed `chunk_bytes`.
void Layout::count_rounds(double largest_share, uint32_t chunk_bytes) {
  const auto room = static_cast<double>(chunk_bytes - 2 * alignment_);
  rounds_ = static_cast<size_t>(std::ceil(static_cast<double>(bytes_) * largest_share / room));
}

void Layout::divide_by_share(const std::vector<double>& shares) {
  double start = 0;
  for (uint32_t site = 0; site < shares.size(); ++site) {
    if (shares[site] > 0) portions_.push_back({site, static_cast<uint32_t>(start * kWholeRound)});
    start += shares[site];
  }
}

// Cuts a small tensor into `count` equal chunks, and draws their sites by the id, weighted by
// share. So over many operations each site gets its share.
void Layout::divide_among_a_few(const std::vector<double>& shares, size_t count) {
  const double phase = std::ldexp(static_cast<double>(id_ * kGoldenRatio >> 44), -20);
  uint32_t site = 0;
  double covered = shares[0];
  for (size_t i = 0; i < count; ++i) {
    const double point = (static_cast<double>(i) + phase) / static_cast<double>(count);
    while (covered <= point && site + 1 < shares.size()) covered += shares[++site];
    portions_.push_back({site, static_cast<uint32_t>(i * kWholeRound / count)});
  }
}

size_t Layout::start_of(size_t index) const {
  if (index == chunks()) return bytes_;
  __extension__ using Wide = unsigned __int128;
  const Wide scaled_start =
      Wide{index / portions_.size()} * kWholeRound + portions_[index % portions_.size()].start;
  const auto start = static_cast<size_t>(scaled_start * bytes_ / kWholeRound / rounds_);
  return start - start % alignment_;
}

Chunk Layout::chunk(size_t index) const {
  if (partition_bytes_ != 0) {
    // Steps of the golden ratio give the sites their shares of any few consecutive partitions.
    const uint64_t point = (id_ + index * kGoldenRatio) / (~uint64_t{0} / kWholeRound + 1);
    const auto after =
        std::partition_point(portions_.begin(), portions_.end(),
                             [&](const Portion& portion) { return portion.start <= point; });
    const size_t offset = index * partition_bytes_;
    return {offset, std::min(partition_bytes_, bytes_ - offset), std::prev(after)->site,
            id_ + index};
  }
  const size_t offset = start_of(index);
  const size_t portion = index % portions_.size();
  return {offset, start_of(index + 1) - offset, portions_[portion].site,
          id_ + index / portions_.size() + portion};
}

}  // namespace bps

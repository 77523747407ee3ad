#include "tests/support/native/link_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ps_core/topology/group.h"
#include "tests/support/native/rosters.h"

namespace bps::test {
namespace {

constexpr double kModelRoundTrip = 100e-6;
constexpr double kMaxJitter = 500e-6;

double seconds_for(double bytes, double mbit) { return bytes * 8e-6 / mbit; }

}  // namespace

double Pauses::skip(double time) const {
  return time + std::max(seconds - std::fmod(time, period), 0.0);
}

LinkModel::LinkModel(size_t hosts, const std::vector<double>& spare_mbits, Queueing queueing,
                     size_t tensors)
    : sizes_on_link(tensors, 1),
      topology_(
          topology_of(std::string("abcdefgh", hosts), std::string("stuvwxyz", spare_mbits.size()))),
      queueing_(queueing),
      pacer_(topology_, 1),
      balancers_(tensors, Balancer(topology_, false)),
      last_turn_(topology_.sites().size()),
      spare_free_at_(spare_mbits.size()) {
  for (const double mbit : spare_mbits) spares.push_back({mbit});
}

double LinkModel::slowest_of(int steps) {
  double slowest = 0;
  for (int i = 0; i < steps; ++i) slowest = std::max(slowest, step());
  return slowest;
}

double LinkModel::ideal(double k) const {
  const double n = topology_.hosts();
  return seconds_for(step_bytes, host_mbit) * 2 * n * (n - 1) / (n * n + k * n - 2 * k);
}

double LinkModel::speed_of(size_t spare) const {
  uint8_t lowest = kFullSpeed;
  for (const Balancer& balancer : balancers_) {
    const std::vector<uint8_t> speeds = balancer.speeds();
    if (!speeds.empty()) lowest = std::min(lowest, speeds[spare]);
  }
  return lowest / double{kFullSpeed};
}

void LinkModel::set_present(size_t spare, bool present) {
  for (Balancer& balancer : balancers_) {
    balancer.set_present(topology_.hosts() + static_cast<uint32_t>(spare), present);
  }
}

// As after a quick backward pass, all plans are made before the first chunk leaves.
std::vector<LinkModel::Sent> LinkModel::plan_step() {
  std::vector<Sent> chunks;
  for (size_t tensor = 0; tensor < balancers_.size(); ++tensor) {
    const std::vector<uint8_t> speeds = balancers_[tensor].speeds();
    const auto shares = shares_of_sum(topology_, Group(topology_).hosts(), speeds);
    const Layout layout(static_cast<size_t>(step_bytes) / balancers_.size(), shares, 0,
                        pacer_.chunk_bytes(*std::max_element(shares.begin(), shares.end())));
    round_bytes_ = layout.round_bytes();
    for (size_t i = 0; i < layout.chunks(); ++i) {
      const Chunk chunk = layout.chunk(i);
      if (chunk.size == 0) continue;
      chunks.push_back({chunk, speed_of_site(topology_, speeds, chunk.site),
                        sizes_on_link[tensor] * static_cast<double>(chunk.size)});
    }
  }
  return chunks;
}

double LinkModel::step() {
  const double began_at = last_delivery_at_ = time_;
  const std::vector<Sent> chunks = plan_step();
  auto next = chunks.begin();
  while (next != chunks.end() || !host_queue_.empty() || !results_.empty()) {
    const size_t window = std::max(pacer_.window(kModelRoundTrip), 2 * round_bytes_);
    while (next != chunks.end() && bytes_in_flight_ < window) send(*next++);
    if (!host_queue_.empty() && (results_.empty() || host_free_at_ < next_delivery_at())) {
      cross_host_link();
    } else {
      deliver(next != chunks.end());
    }
  }
  return time_ - began_at;
}

// In a fair queue, a chunk's turn comes after as many bytes of each other busy connection.
void LinkModel::send(Sent sent) {
  const Chunk& chunk = sent.chunk;
  sent.at = time_;
  double& turn = last_turn_[chunk.site];
  turn = std::max(turn, turn_) + sent.link_bytes;
  host_queue_.emplace(queueing_ == Queueing::kFair ? turn : time_, sent);
  bytes_in_flight_ += chunk.size;
}

// A chunk that a host sums also stands for this host's part in summing such chunks.
void LinkModel::cross_host_link() {
  const auto [turn, sent] = *host_queue_.begin();
  host_queue_.erase(host_queue_.begin());
  turn_ = turn;
  const double n = topology_.hosts();
  const double bytes = sent.link_bytes;
  const bool on_host = sent.chunk.site < topology_.hosts();
  const double crossing = seconds_for(on_host ? bytes * 2 * (n - 1) / n : bytes, host_mbit);
  double time = host_free_at_ = network_pauses.skip(std::max(host_free_at_, sent.at) + crossing);
  if (!on_host) {
    const ModelSpare& spare = spares[sent.chunk.site - topology_.hosts()];
    double& free_at = spare_free_at_[sent.chunk.site - topology_.hosts()];
    free_at = spare.pauses.skip(
        network_pauses.skip(std::max(free_at, time) + seconds_for(n * bytes, spare.mbit)));
    time = free_at + spare.distance;
  }
  results_.emplace(time + kModelRoundTrip + jitter(), sent);
}

double LinkModel::next_delivery_at() const {
  const auto& [arrival, sent] = *results_.begin();
  const double work = seconds_for(static_cast<double>(sent.chunk.size), processor_mbit);
  return worker_pauses.skip(std::max(time_, arrival) + work);
}

void LinkModel::deliver(bool backlog) {
  time_ = next_delivery_at();
  const Sent sent = results_.extract(results_.begin()).mapped();
  bytes_in_flight_ -= sent.chunk.size;
  Delivery delivery;
  delivery.bytes = static_cast<size_t>(sent.link_bytes);
  delivery.site = sent.chunk.site;
  delivery.elapsed = time_ - std::exchange(last_delivery_at_, time_);
  delivery.backlog = backlog;
  delivery.speed = sent.speed;
  for (Balancer& balancer : balancers_) {
    delivery.latency = time_ - sent.at + jitter();  // No two hosts see quite the same.
    delivery.waited = sent.chunk.site == 0 ? delivery.latency : 0;
    balancer.record(delivery);
  }
  delivery.bytes = sent.chunk.size;
  pacer_.record(delivery, kModelRoundTrip);
}

double LinkModel::jitter() {
  return kMaxJitter * static_cast<double>(random_()) / std::mt19937::max();
}

}  // namespace bps::test

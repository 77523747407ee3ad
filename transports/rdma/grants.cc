#include "transports/rdma/grants.h"

#include <algorithm>

namespace bps::rdma {
namespace {

constexpr size_t kShortestPeriod = 64;
constexpr size_t kRoundTripsInPeriod = 8;

}  // namespace

void Grants::on_announced(Incoming& message, bool found_no_grant) {
  follow_demand(message, found_no_grant);
  Landings& landings = hub_.landings();
  for (; !standing_.empty() && !message.landing; standing_.pop_front()) {
    const Landing& landing = landings[standing_.front()];
    const size_t size = landing.buffer.size();
    standing_bytes_ -= size;
    landings.end_standing(size);
    if (size >= message.size) {
      assign(message, landing.id);
    } else {
      if (landing.state == Landing::State::kExpected) paths_[landing.path].expected_bytes -= size;
      landings.close(landing.id);
    }
  }
  if (!message.landing) ungranted_.push_back(&message);
}

// A standing grant would cost a copy where a payload can land in the receiver's own memory. While
// some do, the link goes without, and the window above it grows by the round trips instead.
void Grants::follow_demand(const Incoming& message, bool found_no_grant) {
  messages_since_direct_ = message.payload.empty() ? messages_since_direct_ + 1 : 0;
  const size_t size = (message.size + kPayloadUnit - 1) / kPayloadUnit * kPayloadUnit;
  period_.largest = std::max(period_.largest, size);
  period_.lacked_grant |= found_no_grant;
  standing_size_ = std::max(standing_size_, size);
  wanted_standing_ += found_no_grant;
  if (++period_.messages >= std::max(kShortestPeriod, kRoundTripsInPeriod * wanted_standing_)) {
    standing_size_ = period_.largest;
    if (!period_.lacked_grant) wanted_standing_ -= (wanted_standing_ + 7) / 8;
    period_ = {};
  }
  const size_t share = hub_.landings().standing_limit() / hub_.links / standing_size_;
  wanted_standing_ =
      messages_since_direct_ < kShortestPeriod ? 0 : std::min(wanted_standing_, share);
}

void Grants::on_landed(const Landing& landing) {
  paths_[landing.path].expected_bytes -= landing.buffer.size();
}

bool Grants::update() {
  Landings& landings = hub_.landings();
  for (; !ungranted_.empty(); ungranted_.pop_front()) {
    Incoming& message = *ungranted_.front();
    Buffer buffer = std::exchange(message.payload, {});
    if (buffer.empty()) buffer = landings.take(message.size);
    if (buffer.empty()) return false;
    assign(message, grant(std::move(buffer)));
  }
  while (standing_bytes_ + standing_size_ <= wanted_standing_ * standing_size_ &&
         wanted_standing_ != 0) {
    Buffer buffer = landings.take_standing(standing_size_);
    if (buffer.empty()) break;
    standing_bytes_ += standing_size_;
    standing_.push_back(grant(std::move(buffer)));
  }
  return true;
}

void Grants::assign(Incoming& message, uint32_t landing) {
  message.landing = landing;
  message.payload = Buffer();
  paths_[hub_.landings()[landing].path].carried_bytes += message.size;
}

// The path with the fewest bytes to come is the best, so a slow path gets less. A path's lead over
// the others counts too, up to a limit, since chunks that come one at a time find all paths idle.
uint32_t Grants::best_path() const {
  const auto first = paths_.begin() + 1;
  uint64_t least = UINT64_MAX;
  for (auto path = first; path != paths_.end(); ++path)
    least = std::min(least, path->carried_bytes);
  const auto cost = [least](const OnPath& path) {
    const uint64_t lead = std::min<uint64_t>(path.carried_bytes - least, kMaxPayload);
    return std::pair(path.expected_bytes + lead, path.carried_bytes);
  };
  const auto is_better = [&](const OnPath& a, const OnPath& b) { return cost(a) < cost(b); };
  return static_cast<uint32_t>(std::min_element(first, paths_.end(), is_better) - paths_.begin());
}

uint32_t Grants::grant(Buffer buffer) {
  const auto size = static_cast<uint32_t>(buffer.size());
  const uint32_t index = best_path();
  paths_[index].expected_bytes += size;
  const Target target = hub_.open_landing({link_, index, std::move(buffer)}, paths_[index].rail);
  unsent.push_back({target, size, index});
  return target.write_id;
}

std::vector<uint32_t> Grants::clear() {
  hub_.landings().end_standing(std::exchange(standing_bytes_, 0));
  std::vector<uint32_t> landings(standing_.begin(), standing_.end());
  standing_.clear();
  ungranted_.clear();
  unsent.clear();
  return landings;
}

}  // namespace bps::rdma

#include "ps_core/data/tallies.h"

namespace bps {
namespace {

constexpr size_t kPatience = 8;  // In results, which the hosts have to keep meanwhile.

}  // namespace

bool Tallies::lacks_oldest(uint32_t endpoint) {
  const Account& account = accounts_[endpoint];
  return account.received == account.settled;
}

void Tallies::note(uint32_t endpoint, uint32_t received) {
  Account& account = accounts_[endpoint];
  if (received - account.received > account.sent - account.received) throw Garbled();
  account.received = received;
  account.is_asked = false;
}

std::vector<uint32_t> Tallies::add(const Pieces& pushes) {
  const auto lacks = [this](uint32_t endpoint) { return lacks_oldest(endpoint); };
  while (!unsettled_.empty() && std::none_of(unsettled_[0].begin(), unsettled_[0].end(), lacks)) {
    for (const uint32_t endpoint : unsettled_[0]) ++accounts_[endpoint].settled;
    unsettled_.pop_front();
    since_settling_ = 0;
  }
  std::vector<uint32_t> silent;
  if (++since_settling_ > kPatience) {
    for (const uint32_t endpoint : unsettled_[0]) {
      if (lacks(endpoint) && !std::exchange(accounts_[endpoint].is_asked, true)) {
        silent.push_back(endpoint);
      }
    }
  }
  Receivers& receivers = unsettled_.emplace_back();
  receivers.reserve(pushes.size());
  for (const Piece& push : pushes) {
    ++accounts_[push.from].sent;
    receivers.push_back(push.from);
  }
  return silent;
}

}  // namespace bps

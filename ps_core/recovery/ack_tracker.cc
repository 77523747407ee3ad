#include "ps_core/recovery/ack_tracker.h"

namespace bps {
namespace {

// Silent hosts are asked after this many results in a row were sent without an older one settling.
// The hosts have to keep those results meanwhile.
constexpr size_t kMaxResultsBeforeAsking = 8;

}  // namespace

bool AckTracker::lacks_oldest(uint32_t host) {
  const Counts& counts = counts_[host];
  return counts.received == counts.settled;
}

void AckTracker::note_ack_count(uint32_t host, uint32_t received) {
  Counts& counts = counts_[host];
  if (received - counts.received > counts.sent - counts.received) throw Garbled();
  counts.received = received;
  counts.is_asked = false;
}

std::vector<uint32_t> AckTracker::add_result(const Pieces& pushes) {
  const auto lacks = [this](uint32_t host) { return lacks_oldest(host); };
  while (!unsettled_.empty() && std::none_of(unsettled_[0].begin(), unsettled_[0].end(), lacks)) {
    for (const uint32_t host : unsettled_[0]) ++counts_[host].settled;
    unsettled_.pop_front();
    results_since_settling_ = 0;
  }
  std::vector<uint32_t> silent;
  if (++results_since_settling_ > kMaxResultsBeforeAsking) {
    for (const uint32_t host : unsettled_[0]) {
      if (lacks(host) && !std::exchange(counts_[host].is_asked, true)) {
        silent.push_back(host);
      }
    }
  }
  Receivers& receivers = unsettled_.emplace_back();
  receivers.reserve(pushes.size());
  for (const Piece& push : pushes) {
    ++counts_[push.from].sent;
    receivers.push_back(push.from);
  }
  return silent;
}

}  // namespace bps

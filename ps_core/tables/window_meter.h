// Finds out how many bytes a rank's links to the holders need in flight: twice their rate times
// their round trip. The client's thread owns it.
#pragma once

#include <algorithm>
#include <cstddef>

namespace bps {

class WindowMeter {
 public:
  // Notes the reply to a request of `bytes`. The times are in seconds.
  void record(size_t bytes, double sent_at, double time) {
    if (round_trip_ == 0 || time - sent_at < round_trip_) round_trip_ = time - sent_at;
    // Time with nothing in flight does not count.
    seconds_ += time - std::max(last_reply_at_, sent_at);
    last_reply_at_ = time;
    bytes_ += static_cast<double>(bytes);
    if (bytes_ < std::max(kLeastInterval, 4 * needed_) || seconds_ <= 0) return;
    needed_ = std::min(2 * bytes_ / seconds_ * round_trip_, kMostNeeded);
    bytes_ = seconds_ = 0;
  }

  size_t needed() const { return static_cast<size_t>(needed_); }

 private:
  static constexpr double kLeastInterval = 8 << 20;
  static constexpr double kMostNeeded = 64 << 20;

  double round_trip_ = 0;  // The least so far.
  double last_reply_at_ = 0;
  double bytes_ = 0;
  double seconds_ = 0;
  double needed_ = 0;
};

}  // namespace bps

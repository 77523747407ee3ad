// Notices that a TCP connection stands still, so that its link can heal through a new one. The
// connection owns it, and so the van's thread does.
//
// Time is counted by the checks and not read from a clock, since the process may be paused between
// two of them.
#pragma once

#include "transports/system.h"

namespace bps::tcp {

class Watchdog {
 public:
  void note_written(size_t bytes) {
    bytes_written_ += bytes;
    is_delivered_ = false;
  }
  void note_read(size_t bytes) { bytes_read_ += bytes; }
  // Says that a record of TLS has arrived in part. Returns true if the checks must start for that.
  bool note_partial_record() { return !std::exchange(watches_record_, true); }

  // Call this every `seconds` while it returns true, and then ask has_timed_out().
  bool check(const Fd& socket, bool is_inside_record, double seconds);
  bool has_timed_out() const { return has_timed_out_; }

 private:
  bool check_delivery(const Fd& socket, double seconds);
  void check_record(const Fd& socket, double seconds);

  bool has_timed_out_ = false;

  bool is_delivered_ = false;  // Whether all written bytes were acknowledged at the last check.
  uint64_t bytes_written_ = 0;
  uint64_t bytes_acknowledged_ = 0;
  double silence_ = 0;  // Seconds.

  bool watches_record_ = false;
  uint64_t bytes_read_ = 0;
  uint64_t bytes_arrived_ = 0;  // At the last check.
  double record_stalled_ = 0;   // Seconds.
};

}  // namespace bps::tcp

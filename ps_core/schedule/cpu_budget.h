// The CPU budget says whether an I/O thread has the time for the plane code. The code makes a job
// faster while a link is the limit, and slower while the cores are.
//
// The budget looks at the periods in which chunks pass through the thread, and is reviewed after
// each 50 ms of those. The thread has time in either of two cases:
//
// - Its work, with the coding, takes clearly less time than the chunks take without coding. Time in
//   which the thread waits for a core counts as work.
// - Its links are so slow that coding takes under a tenth of that time. That holds even while a
//   backward pass takes the cores.
//
// Each I/O thread owns one budget. Times are in seconds.
#pragma once

#include <cstddef>

#include "ps_core/telemetry/sample.h"

namespace bps {

class CpuBudget {
 public:
  // `coder_speed` is as in a PlaneKernel.
  explicit CpuBudget(double coder_speed) : coder_speed_(coder_speed) {}

  bool has_time() const { return has_time_; }

  // A chunk has left or arrived over the network. `bytes` is what the code takes, or would take.
  void count(size_t bytes, double time);
  // No chunk was under way since the last one, so that time does not count.
  void skip_to(double time) { last_chunk_at_ = time; }

  bool is_due() const;
  // `use` has the thread's totals since its start.
  void review(const ThreadUse& use);

 private:
  // The chunks since the last review.
  struct Period {
    double seconds = 0;
    double bytes = 0;
  };

  double coder_speed_;
  bool has_time_ = true;  // Most links are slower than a core.
  Period period_;
  double last_chunk_at_ = 0;
  ThreadUse reviewed_use_;
  double uncoded_rate_ = 0;  // The bytes per second that were lately reached without coding.
  int trusted_periods_ = 0;  // For how many more periods that rate counts.
};

}  // namespace bps

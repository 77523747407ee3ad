#include "ps_core/schedule/cpu_budget.h"

#include <algorithm>
#include <utility>

namespace bps {
namespace {

constexpr double kPeriodSeconds = 0.05;
// On a link that is fast enough for the cores to matter, chunks follow each other more closely than
// this. So the rest of a longer gap is a pause, and must not pass for idle time.
constexpr double kLongestGap = 0.001;
// A thread that is busier than this makes its link wait now and then.
constexpr double kHighestLoad = 0.8;
// The code saves an eighth of the link's time at least, so it may always take a tenth.
constexpr double kNegligibleLoad = 0.1;
// One slow period must not make coding look good for long, so the uncoded rate falls only slowly.
constexpr double kRateDecay = 0.9;
// The uncoded rate is trusted for so many periods. If the code is on only because of that rate, one
// period without the code then measures it again.
constexpr int kTrustedPeriods = 25;

double seconds_between(uint64_t before_ns, uint64_t after_ns) {
  return static_cast<double>(after_ns - before_ns) / 1e9;
}

}  // namespace

void CpuBudget::count(size_t bytes, double time) {
  period_.seconds += std::min(time - std::exchange(last_chunk_at_, time), kLongestGap);
  period_.bytes += static_cast<double>(bytes);
}

bool CpuBudget::is_due() const { return period_.seconds >= kPeriodSeconds; }

void CpuBudget::review(const ThreadUse& use) {
  const Period period = std::exchange(period_, {});
  const ThreadUse before = std::exchange(reviewed_use_, use);
  const double running = seconds_between(before.running_ns, use.running_ns);
  const double queued = seconds_between(before.queued_ns, use.queued_ns);

  const double coding = period.bytes / coder_speed_;
  double with_coding = running + queued;
  double without_coding = period.seconds;
  if (!has_time_) {
    // The coding would have to wait for a core as much as the other work does.
    with_coding += running > 0 ? coding * (running + queued) / running : coding;
    uncoded_rate_ = std::max(period.bytes / period.seconds, kRateDecay * uncoded_rate_);
    trusted_periods_ = kTrustedPeriods;
  } else if (trusted_periods_ > 0 && uncoded_rate_ > 0) {
    --trusted_periods_;
    without_coding = std::max(without_coding, period.bytes / uncoded_rate_);
  }
  has_time_ =
      with_coding < kHighestLoad * without_coding || coding < kNegligibleLoad * without_coding;
}

}  // namespace bps

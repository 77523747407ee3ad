#include "tests/support/native/clock.h"

namespace {

std::chrono::steady_clock::duration elapsed;

}  // namespace

// The core takes a time of zero to mean never.
void bps::test::reset_clock() { elapsed = std::chrono::hours(1); }
void bps::test::advance_clock(std::chrono::milliseconds span) { elapsed += span; }

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return time_point(elapsed += microseconds(1));
}

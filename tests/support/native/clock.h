// A clock that tests control, so that a test or a fuzzer's input always takes the same course.
//
// clock.cc replaces std::chrono::steady_clock::now() in the whole program. Each reading advances
// the clock by one microsecond.
#pragma once

#include <chrono>

namespace bps::test {

void reset_clock();
void advance_clock(std::chrono::milliseconds span);

}  // namespace bps::test

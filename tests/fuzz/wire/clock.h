// clock.cc stands in for the steady clock, so that an input always takes the same course.
#pragma once

#include <chrono>

namespace bps::fuzz {

void reset_clock();
void advance_clock(std::chrono::milliseconds span);

}  // namespace bps::fuzz

// The core's threads, and their clock.
#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace bps {

// The thread takes no signals, and rounds by IEEE's defaults whatever its parent has set.
std::thread start_thread(const char* name, std::function<void()> body);

inline double now() {  // Seconds.
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace bps

// Lines for the user, on standard error.
#pragma once

#include <cstdint>
#include <string>

namespace bps {

enum class Level : uint8_t { kInfo, kWarning, kSilent };
void set_log_level(Level level);
void log(Level level, const std::string& message);

}  // namespace bps

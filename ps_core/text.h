// Pieces of messages for users, and the log.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace bps {

std::string quoted(const std::string& name);  // Control characters are escaped.
std::string seconds_text(double seconds);
std::string listed(const std::vector<std::string>& items);  // The first few, and a count.

enum class Level : uint8_t { kInfo, kWarning, kSilent };
void set_log_level(Level level);
void log(Level level, const std::string& message);

}  // namespace bps

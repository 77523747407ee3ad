// Pieces of messages for users.
#pragma once

#include <string>
#include <vector>

namespace bps {

std::string quoted(const std::string& name);  // Control characters are escaped.
std::string seconds_text(double seconds);
std::string listed(const std::vector<std::string>& items);  // The first few, and a count.

}  // namespace bps

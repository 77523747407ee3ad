// Formatting for the messages that users read.
#pragma once

#include <string>
#include <vector>

namespace bps {

std::string quoted(const std::string& name);  // Control characters are escaped.
std::string seconds_text(double seconds);     // Such as "0.25 s" or "30 s".
// What follows the name of a role whose link has ended for `reason`.
std::string gone_text(const std::string& reason);
// Joins the first 8 items with commas, and counts the rest.
std::string listed(const std::vector<std::string>& items);

}  // namespace bps

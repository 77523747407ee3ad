#include "ps_core/text.h"

#include <algorithm>
#include <array>
#include <cstdio>

namespace bps {

std::string quoted(const std::string& name) {
  constexpr const char* kHex = "0123456789abcdef";
  std::string text = "\"";
  for (const char character : name) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || code == 0x7f) {
      text += {'\\', 'x', kHex[code >> 4], kHex[code & 15]};
    } else {
      text += character;
    }
  }
  return text + '"';
}

std::string seconds_text(double seconds) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), seconds < 10 ? "%.2g s" : "%.0f s", seconds);
  return text.data();
}

std::string gone_text(const std::string& reason) {
  return "is gone: " + reason + ". It crashed, was killed or is cut off; check its log.";
}

std::string listed(const std::vector<std::string>& items) {
  const size_t shown = std::min<size_t>(items.size(), 8);
  std::string text;
  for (size_t i = 0; i < shown; ++i) text += (i == 0 ? "" : ", ") + items[i];
  if (shown < items.size()) text += " and " + std::to_string(items.size() - shown) + " more";
  return text;
}

}  // namespace bps

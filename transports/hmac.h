// HMAC-SHA256 (RFC 2104, FIPS 180-4). The core has its own so that it needs no crypto library at
// run time, and cannot clash with the one that a framework brings.
#pragma once

#include <string>

namespace bps {

std::string hmac_sha256(const std::string& key, const std::string& message);  // 32 bytes.

}  // namespace bps

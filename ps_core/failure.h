// What can go wrong, in the kinds that Python turns into its exception classes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "transports/van.h"

namespace bps {

enum class Cause : uint8_t { kConfig, kPeerLost, kMismatch, kStall, kUsage, kSystem };

class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message) : runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

}  // namespace bps

// What can go wrong, in the kinds that Python turns into its exception classes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "transports/van.h"

namespace bps {

constexpr size_t kMaxTextBytes = 2000;  // Of what one role adds to a message.

enum class Cause : uint8_t { kConfig, kPeerLost, kMismatch, kStall, kUsage, kSystem };

class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message) : runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

// For an exception that is no Failure: what `who` ran out of, if anything, and how to get more.
Failure system_failure(const std::string& who, const std::exception& error);

}  // namespace bps

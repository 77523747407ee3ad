// Failure, the core's one exception for what users, peers and networks can cause.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "transports/van.h"

namespace bps {

constexpr size_t kMaxTextBytes = 2000;  // The most text that one role may add to a message.

// The binding raises one Python exception class for each cause.
enum class Cause : uint8_t { kConfig, kPeerLost, kMismatch, kStall, kUsage, kSystem };

class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message) : runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

// What a call gets after the job has ended well.
inline Failure job_has_shut_down() { return {Cause::kUsage, "The job has shut down."}; }

// Turns any other exception into a Failure. If the process has run out of descriptors, memory or
// threads, the message says so and how to get more. `who` is the message's subject.
Failure system_failure(const std::string& who, const std::exception& error);

}  // namespace bps

// The reasons for a link's end on which somebody acts. All others are only shown to the user.
#pragma once

#include <cerrno>
#include <string>

#include "transports/system.h"

namespace bps {

constexpr const char* kHungUp = "the connection was closed";
constexpr const char* kDamaged = "its bytes were changed on their way";
constexpr const char* kOtherProtocol = "the other end does not speak this protocol";
constexpr const char* kOtherKey = "its BYTEPS_JOB_TOKEN differs from this role's";
constexpr const char* kOtherEncryption = "its BYTEPS_ENCRYPT differs from this role's";

// Nothing listens at the other end's address. If something did, that process has ended.
inline bool is_refusal(const std::string& reason) { return reason == describe_errno(ECONNREFUSED); }

// The other end's host could not be reached, or has not answered. An RDMA van adds the names of
// the ports to the system's words.
inline bool is_silence(const std::string& reason) {
  const auto says = [&](int error) {
    return reason.find(describe_errno(error)) != std::string::npos;
  };
  return says(ETIMEDOUT) || says(EHOSTUNREACH) || says(ENETUNREACH) || says(ENETDOWN);
}

// The connection was there, and something has ended it.
inline bool is_interruption(const std::string& reason) {
  return reason == kHungUp || reason == kDamaged || reason == describe_errno(ECONNRESET) ||
         reason == describe_errno(ECONNABORTED) || reason == describe_errno(EPIPE);
}

// What the user must do if the two ends' settings have kept them apart, or else null.
inline const char* advice_for(const std::string& reason) {
  if (reason == kOtherEncryption) return "Give every role the same value, or leave it unset.";
  if (reason != kOtherKey) return nullptr;
  // byteps_like/_config/token.py makes the file.
  return "Where that variable is not set, the token is in ~/.byteps_like_token. Copy that file "
         "from the scheduler's host to the others, or give every role the same BYTEPS_JOB_TOKEN.";
}

}  // namespace bps

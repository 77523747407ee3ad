// The HMAC that proves the job's key. conformance.cc checks that each van asks for the proof.
#include "transports/hmac.h"

#include <gtest/gtest.h>

namespace bps {
namespace {

std::string hex(const std::string& bytes) {
  std::string text;
  for (const char byte : bytes) {
    for (const int shift : {4, 0})
      text += "0123456789abcdef"[static_cast<uint8_t>(byte) >> shift & 15];
  }
  return text;
}

// Each length of key and of message, on both sides of a block's end. The value is from Python:
//   mac = b""
//   for n in range(200): mac = hmac.digest(b"k" * n, mac + b"\xfe" * n, "sha256")
TEST(Hmac, AgreesWithPython) {
  std::string mac;
  for (size_t n = 0; n < 200; ++n) mac = hmac_sha256(std::string(n, 'k'), mac.append(n, '\xfe'));
  EXPECT_EQ(hex(mac), "802ee73059b007be5c46dede89840607896ae94f050e4db2b4cb0593e6b694f5");
}

}  // namespace
}  // namespace bps

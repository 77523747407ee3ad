#include "transports/hmac.h"

#include <array>
#include <cstdint>

namespace bps {
namespace {

constexpr size_t kBlockBytes = 64;
using State = std::array<uint32_t, 8>;

// The fractional parts of the first primes' square roots, and of their cube roots.
constexpr State kFirstState{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                            0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr std::array<uint32_t, 64> kRoundConstants{
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

uint32_t rotated(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

void absorb(State& state, const char* block) {
  std::array<uint32_t, kRoundConstants.size()> words{};
  for (size_t i = 0; i < kBlockBytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t far = words[i - 15];
    const uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotated(far, 7) ^ rotated(far, 18) ^ far >> 3) + words[i - 7] +
               (rotated(near, 17) ^ rotated(near, 19) ^ near >> 10);
  }
  State working = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t chosen = h + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) +
                            ((e & f) ^ (~e & g)) + kRoundConstants[i] + words[i];
    const uint32_t majority =
        (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {chosen + majority, a, b, c, d + chosen, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

void append_big_endian(std::string& bytes, uint64_t number, int bits) {
  for (int shift = bits - 8; shift >= 0; shift -= 8) bytes += static_cast<char>(number >> shift);
}

std::string sha256(std::string bytes) {
  const uint64_t bits = 8 * bytes.size();
  bytes += '\x80';
  while ((bytes.size() + sizeof bits) % kBlockBytes != 0) bytes += '\0';
  append_big_endian(bytes, bits, 64);
  State state = kFirstState;
  for (size_t at = 0; at < bytes.size(); at += kBlockBytes) absorb(state, &bytes[at]);
  std::string digest;
  for (const uint32_t word : state) append_big_endian(digest, word, 32);
  return digest;
}

std::string padded(std::string key, char mask) {
  key.resize(kBlockBytes);
  for (char& byte : key) byte = static_cast<char>(byte ^ mask);
  return key;
}

}  // namespace

std::string hmac_sha256(const std::string& key, const std::string& message) {
  const std::string short_key = key.size() > kBlockBytes ? sha256(key) : key;
  return sha256(padded(short_key, 0x5c) + sha256(padded(short_key, 0x36) + message));
}

}  // namespace bps

// One end of a test's links: a real van, with a receiver that keeps all that it gets.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "transports/poller.h"
#include "transports/pool.h"
#include "transports/van.h"

namespace bps {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char* kKey = "the key";

inline Label label_of(uint32_t number) {
  Label label;
  label.fill(static_cast<std::byte>(number * 7));
  std::memcpy(label.data(), &number, sizeof number);
  return label;
}

// The bytes are copied in one call. Under emulation, a loop would keep the thread from its van
// until the peer gives up.
inline std::vector<std::byte> bytes_of(uint32_t number, size_t size) {
  constexpr size_t kPeriod = 251;
  static const std::vector<std::byte> kPattern = [] {
    std::vector<std::byte> bytes(kMaxPayload + kPeriod);
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % kPeriod);
    return bytes;
  }();
  const std::byte* const first = kPattern.data() + number % kPeriod;
  return {first, first + size};
}

// Memory that the caller owns. It is wiped as soon as the van releases it.
struct Borrowed final : Lease {
  explicit Borrowed(std::vector<std::byte> content) : bytes(std::move(content)) {}
  Buffer lend() { return {bytes.data(), bytes.size(), this}; }
  void returned() noexcept override {
    ++returns;
    std::fill(bytes.begin(), bytes.end(), std::byte{0xee});
  }
  std::vector<std::byte> bytes;
  int returns = 0;
};

struct Side final : Receiver {
  struct Message {
    std::shared_ptr<Link> link;
    Label label;
    Buffer payload;
  };

  explicit Side(const char* name, const Security& security = {kKey}, double timeout = 10)
      : van(make_van(name, {poller, pool, *this, timeout, {}, security})) {}

  Buffer destination(Link& /*link*/, const Label& /*label*/, size_t /*size*/) override {
    return std::exchange(wanted, {});
  }
  Buffer destination_in_advance(Link& /*link*/, const Label& /*label*/, size_t /*size*/) override {
    return std::exchange(wanted_in_advance, {});
  }
  void on_message(Link& link, const Label& label, Buffer payload) override {
    received.push_back({link.shared_from_this(), label, std::move(payload)});
    if (react) react(link);
  }
  void on_closed(Link& /*link*/, const std::string& reason) override { closed.push_back(reason); }

  void send(Link& link, uint32_t number, size_t size) {
    link.send(label_of(number), pool.copy(bytes_of(number, size).data(), size));
  }
  void turn(std::chrono::milliseconds sleep = 0ms) {
    if (van != nullptr) poller.wait(!van->progress() && van->arm() ? sleep : 0ms);
  }
  bool has(size_t index, uint32_t number, size_t size) const {
    const Message& message = received.at(index);
    const auto bytes = bytes_of(number, size);
    return message.label == label_of(number) && message.payload.size() == size &&
           (size == 0 || std::memcmp(bytes.data(), message.payload.data(), size) == 0);
  }

  Poller poller;
  Pool pool;
  std::vector<Message> received;
  std::vector<std::string> closed;
  std::function<void(Link&)> react;
  Buffer wanted;
  Buffer wanted_in_advance;
  std::unique_ptr<Van> van;
};

}  // namespace bps

// Sends each message back, so that a link has something to be acknowledged.
#pragma once

#include "tests/fuzz/heap.h"

namespace bps::fuzz {

struct Echo final : Receiver {
  Buffer destination(Link& /*link*/, const Label& label, size_t size) override {
    return label[1] == std::byte{} ? Buffer() : buffer_of(Bytes(size));
  }
  void on_message(Link& link, const Label& label, Buffer payload) override {
    if (label[2] == std::byte{0xff}) return link.close();
    link.send(label, std::move(payload));
  }
  void on_closed(Link& /*link*/, const std::string& /*reason*/) override {}
};

}  // namespace bps::fuzz

// A receiver that sends each message back, so that its link has messages to be acknowledged. The
// label decides whether it offers a destination, and whether it closes the link.
#pragma once

#include "tests/fuzz/heap.h"

namespace bps::test {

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

}  // namespace bps::test

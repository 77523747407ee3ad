// While a Network exists, make_van gives vans whose messages wait in it, for the fuzzer to deliver.
#pragma once

#include <deque>

#include "tests/fuzz/script.h"

namespace bps::fuzz {

struct MockLink final : Link {
  explicit MockLink(Receiver& owner) : receiver(owner) {}
  void send(const Label& label, Buffer payload) override;
  void close() override { is_closed = true; }

  void receive(const Label& label, const Bytes& payload);
  void break_off();

  Receiver& receiver;
  MockLink* other = nullptr;  // Without one, what is sent goes nowhere.
  bool is_closed = false;
};

struct Letter {
  MockLink* to;
  Label label;
  Bytes payload;
};

struct Network {
  Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  MockLink& add_link(Receiver& receiver);
  MockLink& accept(const std::string& address);

  std::vector<Receiver*> listeners;  // An address is an index here.
  std::vector<std::shared_ptr<MockLink>> links;
  std::deque<Letter> letters;
};

}  // namespace bps::fuzz

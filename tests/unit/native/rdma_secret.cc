// One end of an RDMA link, over a rail that sends nothing.
#include <gtest/gtest.h>

#include "tests/support/native/network.h"
#include "tests/support/native/rail.h"
#include "transports/poller.h"
#include "transports/rdma/connection.h"
#include "transports/wire.h"

namespace bps::test {
namespace {

struct Counter final : Receiver {
  void on_message(Link& /*link*/, const Label& /*label*/, Buffer /*payload*/) override {
    ++messages;
  }
  void on_closed(Link& /*link*/, const std::string& reason) override { ADD_FAILURE() << reason; }

  int messages = 0;
};

TEST(RdmaLink, IgnoresAPacketWithoutItsSecret) {
  Network network;
  Poller poller;
  Pool pool;
  Counter counter;
  rdma::Rails rails;
  rails.push_back(std::make_unique<MockRail>());
  rdma::Shared shared{{poller, pool, counter, 10},
                      nullptr,
                      std::make_unique<rdma::Hub>(std::move(rails), pool, size_t{32} << 20),
                      {}};
  MockLink& tcp = network.add_link(counter);
  tcp.other = &network.add_link(counter);
  const auto link = std::make_shared<rdma::Connection>(shared, 7, tcp.shared_from_this());
  link->send_hello();
  const auto key = Reader(buffer_of(network.letters.at(0).payload)).get<rdma::LinkKey>();
  const std::string none;
  const Writer two_paths(rdma::LinkKey(), uint32_t{2}, uint32_t{0}, none, none, uint32_t{0}, none,
                         none);
  link->on_tcp_message({std::byte{1}}, two_paths.finish(pool));  // The peer's proposal.

  const Buffer empty_message = buffer_of(Bytes(8 + sizeof(Label)));
  for (const uint64_t secret : {uint64_t{0}, key.secret ^ 1, key.secret}) {
    link->on_packet({key.id, 0, 0, 1, secret}, empty_message);
    link->deliver();
    EXPECT_EQ(counter.messages, secret == key.secret ? 1 : 0);
  }
}

}  // namespace
}  // namespace bps::test

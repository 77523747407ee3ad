// An RDMA rail that sends nothing.
#pragma once

#include "transports/rdma/rail.h"

namespace bps::test {

struct MockPath final : rdma::Path {
  std::string address() const override { return ""; }
  void connect(const std::string& /*peer*/) override {}
  void post(rdma::Post /*post*/) override {}
  bool idle() const override { return true; }
};

struct MockRail final : rdma::Rail {
  std::unique_ptr<rdma::Region> register_memory(const Slab& /*slab*/,
                                                bool /*peers_write*/) override {
    return std::make_unique<rdma::Region>();
  }
  std::unique_ptr<rdma::Path> make_path(uint64_t /*owner*/, bool /*for_packets*/) override {
    return std::make_unique<MockPath>();
  }
  void add_receive(Buffer /*buffer*/, const rdma::Region& /*region*/) override {}
  void flush() override {}
  bool poll(Events& /*events*/) override { return false; }
};

}  // namespace bps::test

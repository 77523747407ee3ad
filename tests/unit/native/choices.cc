// How the RDMA van chooses and pairs ports, on made-up hosts, and how it copes with little memory.
#include <gtest/gtest.h>

#include <set>
#include <system_error>

#include "transports/fabric/domains.h"
#include "transports/rdma/arena.h"
#include "transports/rdma/pairing.h"
#include "transports/verbs/ports.h"

namespace bps {
namespace {

using rdma::Ip;
using Type = verbs::Port::Type;
using Names = std::vector<std::string>;

rdma::Request request(const std::string& devices = "", int gid_index = -1) {
  return {{devices, gid_index}, "10.0.0.1", 60};
}

template <typename Call>
void expect_refusal(Call call, const Names& words) {
  try {
    call();
    ADD_FAILURE() << "nothing was refused";
  } catch (const std::runtime_error& error) {
    for (const std::string& word : words) {
      EXPECT_NE(std::string(error.what()).find(word), std::string::npos) << error.what();
    }
  }
}

// The table of a ConnectX card: link-local first, v1 before v2, and a hole.
verbs::Port roce(int index, const std::string& fault = "") {
  const Ip local = Ip::parse("fe80::1"), v6 = Ip::parse("fd00::1");
  const Ip v4 = Ip::parse("10.0." + std::to_string(index) + ".1");
  return {"mlx5_" + std::to_string(index),
          1,
          Type::kRoce,
          fault,
          {{0, local, false},
           {1, local, true},
           {2, v6, false},
           {3, v6, true},
           {6, v4, false},
           {7, v4, true}}};
}

std::vector<verbs::Port> ten_ports() {
  std::vector<verbs::Port> ports;
  ports.reserve(10);
  for (int i = 0; i < 10; ++i) ports.push_back(roce(i, i == 2 || i == 7 ? "down" : ""));
  return ports;
}

std::string digits(const std::vector<verbs::Choice>& chosen) {
  std::string text;
  for (const verbs::Choice& choice : chosen) text += choice.port.device.back();
  return text;
}

TEST(Ports, AllActiveOnesAreUsedWithTheirRoutableGid) {
  const auto chosen = verbs::choose_ports(ten_ports(), request());
  EXPECT_EQ(digits(chosen), "01345689");
  for (const verbs::Choice& choice : chosen) EXPECT_EQ(choice.gid.index, 7);
  EXPECT_EQ(verbs::choose_ports({roce(0)}, {{}, "fd00::1", 60})[0].gid.index, 3);
}

TEST(Ports, TheVariablesNarrowAndOverride) {
  EXPECT_EQ(digits(verbs::choose_ports(ten_ports(), request("mlx5_3, mlx5_5:1"))), "35");
  EXPECT_EQ(digits(verbs::choose_ports(ten_ports(), request("^mlx5_[0-4]"))), "5689");
  EXPECT_EQ(digits(verbs::choose_ports(ten_ports(), request("mlx5_*,^mlx5_9"))), "0134568");
  EXPECT_EQ(verbs::choose_ports({roce(0)}, request("", 6))[0].kind(), "RoCE v1");
  expect_refusal([] { verbs::choose_ports(ten_ports(), request("mlx5_0,mlx5_2")); },
                 {"\"mlx5_2\"", "BYTEPS_RDMA_DEVICES", "mlx5_2:1 is down"});
  expect_refusal([] { verbs::choose_ports(ten_ports(), request("^*")); }, {"BYTEPS_RDMA_DEVICES"});
  expect_refusal([] { verbs::choose_ports({roce(0)}, request("", 4)); },
                 {"BYTEPS_RDMA_GID_INDEX is 4", "7 (10.0.0.1, RoCE v2 on IPv4)"});
}

TEST(Ports, InfiniBandNeedsNoAddressAndRoceDoes) {
  const verbs::Port band{"ibp1", 2, Type::kInfiniBand, "", {{0, Ip::parse("fe80::9"), false}}};
  verbs::Port bare = roce(5);
  bare.gids.resize(2);
  const auto chosen = verbs::choose_ports({band, bare}, request());
  ASSERT_EQ(chosen.size(), 1U);
  EXPECT_EQ(chosen[0].kind(), "InfiniBand");
  expect_refusal([&] { verbs::choose_ports({bare}, request()); }, {"no RoCE port has an IP"});
  expect_refusal([] { verbs::choose_ports({roce(3), roce(4)}, request()); },
                 {"10.0.0.1, belongs to no", "10.0.3.1 (mlx5_3:1)", "10.0.4.1 (mlx5_4:1)"});
}

TEST(Ports, OtherKindsOfDeviceAreSentToLibfabric) {
  for (const Type type : {Type::kEfa, Type::kIwarp}) {
    const verbs::Port port{"rdmap0s6", 1, type, "", {}};
    expect_refusal([&] { verbs::choose_ports({port}, request()); }, {"DMLC_ENABLE_RDMA=fabric"});
    EXPECT_EQ(digits(verbs::choose_ports({port, roce(0)}, request())), "0");
  }
}

TEST(Domains, EfaComesFirstWithAllOfItsDevices) {
  const Ip own = Ip::parse("10.0.0.1");
  const std::vector<fabric::DomainInfo> domains{
      {"tcp;ofi_rxm", "", "eth0", own},        {"verbs;ofi_rxm", "", "mlx5_0", own},
      {"efa", "efa-direct", "rdmap1-rdm", {}}, {"efa", "efa", "rdmap1-rdm", {}},
      {"efa", "efa", "rdmap1-rdm", {}},        {"efa", "efa", "rdmap2-rdm", {}}};
  using Indices = std::vector<size_t>;
  EXPECT_EQ(fabric::choose_domains(domains, request(), ""), (Indices{3, 5}));
  EXPECT_EQ(fabric::choose_domains(domains, request("rdmap2*"), ""), Indices{5});
  EXPECT_EQ(fabric::choose_domains({domains[0], domains[1]}, request(), ""), Indices{1});
  EXPECT_EQ(fabric::choose_domains({domains[0]}, request(), "tcp"), Indices{0});
  expect_refusal([&] { fabric::choose_domains(domains, request("efa_9"), ""); },
                 {"\"efa_9\"", "rdmap1-rdm, rdmap2-rdm"});
  expect_refusal([&] { fabric::choose_domains({domains[0]}, request(), "^shm"); },
                 {"no EFA", "tcp;ofi_rxm", "FI_PROVIDER"});
}

// Two NUMA nodes with four ports each.
std::vector<rdma::Port> host(uint32_t thread_on) {
  std::vector<rdma::Port> ports;
  for (uint32_t i = 0; i < 8; ++i) {
    const std::string number = std::to_string(i);
    ports.push_back({"mlx5_" + number, "RoCE", "net" + number, i / 4 != thread_on, 0});
  }
  return ports;
}

TEST(Pairing, ALinkGetsEveryPortAndTheNearOnesFirst) {
  std::set<uint32_t> firsts;
  for (uint32_t rotation = 0; rotation < 8; ++rotation) {
    const auto pairs = rdma::pair_ports(host(1), host(1), rotation);
    ASSERT_EQ(pairs.size(), 8U);
    for (size_t i = 0; i < 8; ++i) {
      EXPECT_EQ(pairs[i].ours, pairs[i].theirs);
      EXPECT_EQ(pairs[i].ours >= 4, i < 4);
    }
    firsts.insert(pairs[0].ours);
  }
  EXPECT_EQ(firsts.size(), 4U);
}

TEST(Pairing, ManyLinksGetOnePathEachAndFillAllPorts) {
  auto ours = host(0), theirs = host(0);
  size_t paths = 0;
  for (uint32_t link = 0; link < 1000; ++link) {
    for (const rdma::Pair& pair : rdma::pair_ports(ours, theirs, link)) {
      ++ours[pair.ours].paths;
      ++paths;
    }
  }
  EXPECT_LT(paths, 1100U);
  for (size_t i = 0; i < 4; ++i) {
    EXPECT_GT(ours[i].paths, 2 * ours[i + 4].paths);
    EXPECT_GT(ours[i + 4].paths, 40U);
  }
}

TEST(Pairing, TheNetworkCountsMoreThanTheNameAndKindsNeverMix) {
  const std::vector<rdma::Port> server{{"mlx5_0", "RoCE", "net6"}, {"mlx5_1", "InfiniBand", ""}};
  const auto pairs = rdma::pair_ports(server, host(0), 0);
  ASSERT_EQ(pairs.size(), 1U);
  EXPECT_EQ(pairs[0].theirs, 6U);
  EXPECT_TRUE(rdma::pair_ports({server[1]}, host(0), 0).empty());
}

TEST(Arena, SettlesForWhatTheSystemGrants) {
  size_t granted = 0;
  int refusals = 0;
  const auto register_slab = [&](const Slab& slab) {
    if (granted + slab.size > 60 * size_t{4096})
      throw std::system_error(ENOMEM, std::generic_category());
    granted += slab.size;
  };
  std::vector<Buffer> taken;  // They outlive the arena.
  rdma::Arena arena({4096, 8, false, size_t{1} << 30}, register_slab,
                    [&](const std::exception&) { ++refusals; });
  for (Buffer buffer; !(buffer = arena.take(4097)).empty();) taken.push_back(buffer);
  EXPECT_EQ(granted, (8U + 32 + 16) * 4096);
  EXPECT_EQ(taken.size(), granted / 8192);
  EXPECT_EQ(refusals, 1);
  std::set<std::byte*> addresses;
  for (const Buffer& buffer : taken) addresses.insert({buffer.data(), buffer.data() + 4096});
  EXPECT_EQ(addresses.size(), 2 * taken.size());
}

TEST(Arena, KeptBuffersAlwaysLeaveRoomForTheLargest) {
  size_t granted = 0;
  rdma::Arena arena({4096, 16, true, 200 * size_t{4096}},
                    [&](const Slab& slab) { granted += slab.size; }, {});
  std::vector<Buffer> kept;
  for (size_t i = 0; i < 1000; ++i) {
    const Buffer buffer = arena.take(i % 2 == 0 ? 16 * size_t{4096} : 1 + i * 997 % 30000);
    ASSERT_FALSE(buffer.empty()) << i;
    if (arena.can_spare(buffer)) kept.push_back(buffer);
  }
  EXPECT_GT(kept.size(), 5U);
  EXPECT_LE(granted, 200U * 4096);
}

}  // namespace
}  // namespace bps

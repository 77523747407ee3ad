// How the RDMA van chooses and pairs ports, on made-up hosts.
#include "transports/verbs/ports.h"

#include <gtest/gtest.h>

#include <set>

#include "transports/fabric/providers.h"
#include "transports/rdma/pairing.h"
#include "transports/rdma/port_choice.h"

namespace bps {
namespace {

using rdma::Ip;
using Type = verbs::Port::Type;
using Names = std::vector<std::string>;

rdma::Request request(const std::string& devices = "", int gid_index = -1) {
  return {{devices, gid_index}, "10.0.0.1", 60};
}

std::vector<verbs::Choice> ports_for(const std::vector<verbs::Port>& ports,
                                     const rdma::Request& asked) {
  Names left_out;
  return verbs::choose_ports(ports, asked, left_out);
}

std::vector<size_t> domains_for(const std::vector<fabric::DomainInfo>& domains,
                                const rdma::Request& asked, const std::string& provider) {
  Names left_out;
  return fabric::choose_domains(domains, asked, provider, left_out);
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
  const auto chosen = ports_for(ten_ports(), request());
  EXPECT_EQ(digits(chosen), "01345689");
  for (const verbs::Choice& choice : chosen) EXPECT_EQ(choice.gid.index, 7);
  EXPECT_EQ(ports_for({roce(0)}, {{}, "fd00::1", 60})[0].gid.index, 3);
}

TEST(Ports, TheVariablesNarrowAndOverride) {
  EXPECT_EQ(digits(ports_for(ten_ports(), request("mlx5_3, mlx5_5:1"))), "35");
  EXPECT_EQ(digits(ports_for(ten_ports(), request("^mlx5_[0-4]"))), "5689");
  EXPECT_EQ(digits(ports_for(ten_ports(), request("mlx5_*,^mlx5_9"))), "0134568");
  EXPECT_EQ(ports_for({roce(0)}, request("", 6))[0].kind(), "RoCE v1");
  expect_refusal([] { ports_for(ten_ports(), request("mlx5_0,mlx5_2")); },
                 {"\"mlx5_2\"", "BYTEPS_RDMA_DEVICES", "mlx5_2:1 is down"});
  expect_refusal([] { ports_for(ten_ports(), request("^*")); }, {"BYTEPS_RDMA_DEVICES"});
  expect_refusal([] { ports_for({roce(0)}, request("", 4)); },
                 {"BYTEPS_RDMA_GID_INDEX is 4", "7 (10.0.0.1, RoCE v2 on IPv4)"});
}

TEST(Ports, InfiniBandNeedsNoAddressAndRoceDoes) {
  const verbs::Port band{"ibp1", 2, Type::kInfiniBand, "", {{0, Ip::parse("fe80::9"), false}}};
  verbs::Port bare = roce(5);
  bare.gids.resize(2);
  const auto chosen = ports_for({band, bare}, request());
  ASSERT_EQ(chosen.size(), 1U);
  EXPECT_EQ(chosen[0].kind(), "InfiniBand");
  expect_refusal([&] { ports_for({bare}, request()); }, {"no RoCE port has an IP"});
  expect_refusal([] { ports_for({roce(3), roce(4)}, request()); },
                 {"10.0.0.1, belongs to no", "10.0.3.1 (mlx5_3:1)", "10.0.4.1 (mlx5_4:1)"});
}

TEST(Ports, OtherKindsOfDeviceAreSentToLibfabric) {
  for (const Type type : {Type::kEfa, Type::kIwarp}) {
    const verbs::Port port{"rdmap0s6", 1, type, "", {}};
    expect_refusal([&] { ports_for({port}, request()); }, {"DMLC_ENABLE_RDMA=fabric"});
    EXPECT_EQ(digits(ports_for({port, roce(0)}, request())), "0");
  }
}

TEST(Domains, EfaComesFirstWithAllOfItsDevices) {
  const Ip own = Ip::parse("10.0.0.1");
  const std::vector<fabric::DomainInfo> domains{
      {"tcp;ofi_rxm", "", "eth0", own},        {"verbs;ofi_rxm", "", "mlx5_0", own},
      {"efa", "efa-direct", "rdmap1-rdm", {}}, {"efa", "efa", "rdmap1-rdm", {}},
      {"efa", "efa", "rdmap1-rdm", {}},        {"efa", "efa", "rdmap2-rdm", {}}};
  using Indices = std::vector<size_t>;
  EXPECT_EQ(domains_for(domains, request(), ""), (Indices{3, 5}));
  EXPECT_EQ(domains_for(domains, request("rdmap2*"), ""), Indices{5});
  EXPECT_EQ(domains_for({domains[0], domains[1]}, request(), ""), Indices{1});
  EXPECT_EQ(domains_for({domains[0]}, request(), "tcp"), Indices{0});
  expect_refusal([&] { domains_for(domains, request("efa_9"), ""); },
                 {"\"efa_9\"", "rdmap1-rdm, rdmap2-rdm"});
  expect_refusal([&] { domains_for({domains[0]}, request(), "^shm"); },
                 {"no EFA", "tcp;ofi_rxm", "FI_PROVIDER"});
}

TEST(Ports, EachOneThatIsLeftOutHasItsReason) {
  verbs::Port bare = roce(3);
  bare.gids.resize(2);
  const verbs::Port efa{"rdmap0s6", 1, Type::kEfa, "", {}};
  Names left_out;
  verbs::choose_ports({roce(0), roce(1, "down"), roce(2), bare, efa}, request("^mlx5_2"), left_out);
  EXPECT_EQ(left_out, (Names{"mlx5_1:1 is down", "mlx5_2:1 is not chosen by BYTEPS_RDMA_DEVICES",
                             "mlx5_3:1 has no IP address", "rdmap0s6:1 needs libfabric"}));
}

TEST(Ports, InfiniBandHasSpeedsAndSubnets) {
  EXPECT_EQ(verbs::gbit_per_second(2, 128), 400);  // Four lanes of NDR.
  EXPECT_EQ(verbs::gbit_per_second(16, 64), 100);  // Two of HDR.
  EXPECT_EQ(verbs::gbit_per_second(1, 3), 0);
  const verbs::Port band{
      "ibp1", 1, Type::kInfiniBand, "", {{0, Ip::parse("fec0:0:0:7::9"), false}}};
  EXPECT_EQ(ports_for({band}, request())[0].network(), "fec0:0:0:7::");
}

// The ports alternate between two NUMA nodes.
std::vector<rdma::Offer> offers(size_t count, double gbit_per_second = 400) {
  std::vector<rdma::Offer> ports(count);
  for (size_t i = 0; i < count; ++i) {
    ports[i].info.name = std::to_string(i);
    ports[i].info.numa_node = static_cast<int>(i % 2);
    ports[i].info.gbit_per_second = gbit_per_second;
  }
  return ports;
}

DeviceOptions thread_of(uint32_t process, uint32_t processes, size_t thread, size_t threads) {
  DeviceOptions options;
  options.process = process;
  options.processes = processes;
  return options.for_thread(thread, threads);
}

TEST(PortChoice, SlowerPortsAreLeftOut) {
  std::vector<rdma::Offer> ports = offers(4);
  ports[0].info.gbit_per_second = 25;
  ports[2].info.gbit_per_second = 0;
  EXPECT_EQ(rdma::remove_slow_ports(ports), Names{"0 has 25 and not 400 Gbit/s"});
  EXPECT_EQ(ports.size(), 3U);
}

TEST(PortChoice, AHostsThreadsLoadAllOfItsPortsAlike) {
  for (const size_t count : {1U, 4U, 7U, 8U, 32U}) {
    for (const auto& [ranks, threads] :
         {std::pair(1U, 1U), {1U, 3U}, {8U, 3U}, {8U, 6U}, {2U, 8U}}) {
      std::vector<double> claimed(count);
      std::set<size_t> sizes;
      for (uint32_t i = 0; i < ranks * threads; ++i) {
        const auto own =
            rdma::deal_ports(offers(count), thread_of(i / threads, ranks, i % threads, threads));
        sizes.insert(own.size());
        for (const rdma::Offer& port : own)
          claimed[std::stoul(port.info.name)] += port.info.gbit_per_second;
      }
      EXPECT_EQ(sizes.size(), 1U);
      for (const double rate : claimed) EXPECT_NEAR(rate, 400, 1e-6);
    }
  }
}

TEST(PortChoice, AThreadOpensFewPortsAndThoseOnItsRanksNode) {
  for (uint32_t rank = 0; rank < 8; ++rank) {
    const auto own = rdma::deal_ports(offers(32), thread_of(rank, 8, 5, 6));
    ASSERT_EQ(own.size(), 2U);
    for (const rdma::Offer& port : own) EXPECT_EQ(port.info.numa_node, static_cast<int>(rank / 4));
  }
}

TEST(PortChoice, EveryThreadReachesEveryNetwork) {
  std::vector<rdma::Offer> ports = offers(4);
  ports[2].info.network = ports[3].info.network = "another";
  DeviceOptions options = thread_of(0, 1, 1, 2);
  const auto own = rdma::deal_ports(ports, options);
  ASSERT_EQ(own.size(), 2U);
  EXPECT_NE(own[0].info.network, own[1].info.network);
  options.separate_rails = true;
  const auto all = rdma::deal_ports(offers(4), options);
  ASSERT_EQ(all.size(), 4U);
  EXPECT_NE(all[0].info.network, all[1].info.network);
}

// With a `network`, each port has a subnet of its own, whose name begins so.
rdma::LinkEnd van_with(uint32_t ports, const std::string& network = "") {
  rdma::LinkEnd end;
  for (uint32_t i = 0; i < ports; ++i) {
    const std::string number = std::to_string(i);
    end.ports.push_back({"mlx5_" + number, "RoCE", network.empty() ? "" : network + number});
  }
  return end;
}

TEST(Pairing, AWorkerUsesAllOfItsPortsTowardsServersWithOne) {
  for (const uint32_t servers : {1U, 8U, 100U, 1000U}) {
    for (const char* network : {"", "routed"}) {
      rdma::LinkEnd worker = van_with(8, network);
      std::vector<double> loads(8);
      size_t paths = 0;
      for (worker.links = 1; worker.links <= servers; ++worker.links, ++worker.turn) {
        const auto pairs = rdma::pair_ports(van_with(1, *network != 0 ? "other" : ""), worker);
        for (const rdma::Pair& pair : pairs)
          loads[pair.theirs] += 1.0 / static_cast<double>(pairs.size());
        paths += pairs.size();
      }
      for (const double load : loads) EXPECT_NEAR(load / (servers / 8.0), 1, 0.1);
      EXPECT_LE(paths, servers + 7 * 96);
    }
  }
}

TEST(Pairing, OneLinkLoadsBothEndsEvenly) {
  for (const auto& [ours, theirs] : {std::pair(2U, 3U), {4U, 8U}, {8U, 8U}, {3U, 5U}}) {
    std::vector<size_t> our_paths(ours), their_paths(theirs);
    const auto pairs = rdma::pair_ports(van_with(ours), van_with(theirs));
    for (const rdma::Pair& pair : pairs) {
      ++our_paths[pair.ours];
      ++their_paths[pair.theirs];
    }
    EXPECT_EQ(our_paths, std::vector<size_t>(ours, pairs.size() / ours));
    EXPECT_EQ(their_paths, std::vector<size_t>(theirs, pairs.size() / theirs));
  }
}

TEST(Pairing, LikeHostsPairTheirRailsAndTakeTurnsAtTheFirst) {
  for (const char* their_network : {"net", "routed"}) {
    std::set<uint32_t> firsts;
    for (rdma::LinkEnd ours = van_with(8, "net"); ours.turn < 8; ++ours.turn) {
      const auto pairs = rdma::pair_ports(ours, van_with(8, their_network));
      ASSERT_EQ(pairs.size(), 8U);
      for (const rdma::Pair& pair : pairs) EXPECT_EQ(pair.ours, pair.theirs);
      firsts.insert(pairs[0].ours);
    }
    EXPECT_EQ(firsts.size(), 8U);
  }
}

TEST(Pairing, TheNetworkCountsMoreThanThePositionAndKindsNeverMix) {
  const rdma::LinkEnd server{{{"mlx5_0", "RoCE", "net6"}, {"mlx5_1", "InfiniBand", ""}}};
  const auto pairs = rdma::pair_ports(server, van_with(8, "net"));
  ASSERT_EQ(pairs.size(), 1U);
  EXPECT_EQ(pairs[0].theirs, 6U);
  EXPECT_TRUE(rdma::pair_ports({{server.ports[1]}}, van_with(8, "net")).empty());
}

}  // namespace
}  // namespace bps

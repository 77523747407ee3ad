// What the scheduler tells each member of a roster.
#include "ps_core/control/briefing.h"

#include <gtest/gtest.h>

#include <random>

namespace bps::test {
namespace {

struct BriefedLink final : Link {
  explicit BriefedLink(bool shares) : shared_memory(shares) {}
  void send(const Label& label, Buffer payload) override {
    bytes += payload.size();
    if (reader.add(type_of(label), payload)) return;
    Reader end(payload);
    briefing = reader.finish(end, shared_memory);
  }
  void close() override {}

  bool shared_memory;
  BriefingReader reader;
  Briefing briefing;
  size_t bytes = 0;
};

void add_member(Roster& roster, bool is_server, uint32_t host, uint32_t worker, size_t threads) {
  const bool is_first = roster.members.empty() || roster.members.back().is_server != is_server;
  Member member;
  member.is_server = is_server;
  member.rank = is_first ? 0 : roster.members.back().rank + 1;
  member.worker_id = is_server ? -1 : static_cast<int32_t>(worker);
  member.machine = "the boot id of host " + std::to_string(host);
  member.process = std::to_string(roster.members.size());
  member.location = "host" + std::to_string(host);
  member.interface = host % 1000 == 3 ? "ib0" : "eth0";
  const std::string prefix =
      "10.0." + std::to_string(host / 256) + "." + std::to_string(host % 256) + ":";
  for (size_t i = 0; i < threads; ++i) {
    const std::string port =
        std::to_string(32768 + (roster.members.size() * 64 + i) * 7919 % 28000);
    member.addresses.push_back({prefix + port, member.process + " " + port});
  }
  roster.members.push_back(member);
}

TEST(Briefing, GivesEachMemberTheJobsTopologyAndEveryAddressThatItDials) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::minstd_rand random(seed + 1);
    const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };
    Roster roster{7, {}, 3};
    for (uint32_t left = 1 + below(12); left != 0; --left) {
      const uint32_t worker = below(8);
      add_member(roster, false, worker % 6, worker, 1 + below(3));
    }
    for (uint32_t left = below(4); left != 0; --left)
      add_member(roster, true, below(9), 0, 1 + below(4));
    const bool shared_memory = seed % 2 == 0;
    const Topology whole(roster, shared_memory);
    Pool pool;
    Briefer briefer(roster, shared_memory, {"a deputy"}, pool);
    for (uint32_t index = 0; index < roster.members.size(); ++index) {
      BriefedLink link(shared_memory);
      briefer.send(link, index, index == 0);
      const Briefing& briefing = link.briefing;
      EXPECT_EQ(Writer(briefing.whole).bytes(),
                Writer(index == 0 ? roster.members : std::vector<Member>()).bytes());
      EXPECT_EQ(briefing.roster.members.at(briefing.own_index).process, std::to_string(index));
      const Topology own(briefing.roster, shared_memory);
      ASSERT_EQ(own.sites().size(), whole.sites().size());
      for (size_t site = 0; site < own.sites().size(); ++site) {
        const auto facts = [site](const Topology& topology) {
          const Site& one = topology.sites()[site];
          return std::tuple(one.members, one.io_thread_count, one.link_share,
                            topology.member_at(one.first_endpoint).interface);
        };
        ASSERT_EQ(facts(own), facts(whole));
      }
      for (uint32_t thread = 0; thread < own.sites()[own.site_of(index)].io_thread_count;
           ++thread) {
        const uint32_t self = own.endpoint_of(index, thread);
        for (const uint32_t peer : whole.peers_of(self)) {
          const auto way = [&](const Topology& topology) {
            const Member& member = topology.member_at(peer);
            const EndpointAddress& address =
                member.addresses.at(topology.endpoints()[peer].io_thread);
            const bool is_local = topology.share_memory(self, peer, member);
            return std::pair(is_local, peer < self ? ""
                                       : is_local  ? address.local
                                                   : address.network);
          };
          EXPECT_EQ(way(own), way(whole));
        }
      }
    }
  }
}

TEST(Briefing, HasAFewBytesForEachLinkOfItsReceiver) {
  constexpr uint32_t kHosts = 1000;
  Roster roster;
  for (uint32_t rank = 0; rank < 8 * kHosts; ++rank)
    add_member(roster, false, rank / 8, rank / 8, 3);
  for (uint32_t server = 0; server < kHosts; ++server)
    add_member(roster, true, kHosts + server, 0, 12);
  Pool pool;
  Briefer briefer(roster, true, {}, pool);
  BriefedLink first(true), last(true), server(true);
  briefer.send(first, 0, false);
  briefer.send(last, 8 * kHosts - 1, false);
  briefer.send(server, 8 * kHosts, false);
  EXPECT_LT(first.bytes, 10U * 3 * 2 * kHosts);
  EXPECT_LT(last.bytes, first.bytes * 3 / 4);
  EXPECT_LT(server.bytes, 2000U);
  EXPECT_EQ(last.briefing.roster.members.back().addresses[7].network,
            roster.members.back().addresses[7].network);
}

}  // namespace
}  // namespace bps::test

// Rosters and topologies for tests, written as strings of machines.
#pragma once

#include "ps_core/topology/topology.h"

namespace bps::test {

// Each character is one process, and names its machine. So ("aab", "x") has two ranks on host a,
// one rank on host b, and a spare server on host x. The members have no I/O threads yet.
inline Roster roster_of(const std::string& ranks, const std::string& servers) {
  Roster roster;
  for (const bool is_server : {false, true}) {
    int32_t rank = 0;
    for (const char machine : is_server ? servers : ranks) {
      Member& member = roster.members.emplace_back();
      member.is_server = is_server;
      member.rank = rank++;
      member.machine = machine;
    }
  }
  return roster;
}

// Servers get one I/O thread more than ranks, so that sites differ in their numbers of endpoints.
inline Topology topology_of(const std::string& ranks, const std::string& servers,
                            size_t io_thread_count = 1) {
  Roster roster = roster_of(ranks, servers);
  for (Member& member : roster.members) {
    member.addresses.resize(member.is_server ? io_thread_count + 1 : io_thread_count);
  }
  return {roster, true};
}

}  // namespace bps::test

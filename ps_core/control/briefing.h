// A briefing is what the scheduler tells one member of its generation's roster.
//
// The whole roster has some hundreds of bytes for each process, and no member needs all that.
// A briefing has:
//
// - the members on the receiver's own machine, in full;
// - an *outline* of all members, which is enough to derive the topology. Consecutive hosts that
//   are alike make one entry in it, however many they are;
// - the addresses that the receiver must dial, in some eight bytes each.
//
// Only the few ranks that may succeed the scheduler, the *keepers*, also get the whole roster.
#pragma once

#include <map>

#include "ps_core/control/channel.h"
#include "ps_core/topology/topology.h"

namespace bps {

struct Briefing {
  // A member on another machine has only what the topology and the links need.
  Roster roster;
  uint32_t own_index = 0;
  std::vector<Member> whole;         // Empty unless the receiver is a keeper.
  std::vector<std::string> keepers;  // Where their deputies listen.
};

// Makes each distinct part of a generation's briefings once. The scheduler's thread owns it.
class Briefer {
 public:
  Briefer(Roster roster, bool shared_memory, std::vector<std::string> keepers, Pool& pool);

  void send(Link& link, uint32_t roster_index, bool is_keeper);

 private:
  struct AddressPiece {
    uint32_t last_endpoint;
    Buffer payload;
  };

  const std::vector<Buffer>& members_on(const std::string& machine);
  const std::vector<AddressPiece>& addresses_for(uint32_t roster_index);

  const Roster roster_;
  const Topology topology_;
  const std::vector<std::string> keepers_;
  Pool& pool_;
  std::vector<Buffer> outline_;
  std::vector<Buffer> whole_;
  std::map<std::string, std::vector<Member>> machines_;
  std::map<std::string, std::vector<Buffer>> machine_pieces_;
  // Ranks with the same place on hosts of the same size have the same counterparts.
  std::map<std::pair<uint32_t, uint32_t>, std::vector<AddressPiece>> addresses_;
};

// Puts a briefing together from its messages. Both methods may throw Garbled.
class BriefingReader {
 public:
  // Returns false if the message is no part of a briefing, or its end.
  bool add(Control type, const Buffer& payload);
  // `end` is at the fields of kRosterEnd. Afterwards this reader is empty again.
  Briefing finish(Reader& end, bool shared_memory);

 private:
  std::vector<std::pair<Control, Buffer>> pieces_;
};

}  // namespace bps

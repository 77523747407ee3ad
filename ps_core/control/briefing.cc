#include "ps_core/control/briefing.h"

#include <algorithm>
#include <set>

namespace bps {
namespace {

// A rank skips the pieces that have only hosts before its own.
constexpr size_t kAddressPieceBytes = size_t{16} << 10;
constexpr uint64_t kMaxMembers = 1 << 20;

// An entry of the outline: consecutive workers, or hosts of servers, that are alike. Each has the
// next number as a machine and as a worker.
struct OutlineEntry {
  uint32_t workers = 1;
  uint32_t members_of_each = 1;
  uint32_t first_machine = 0;
  uint32_t first_worker = 0;
  uint32_t io_threads = 0;
  bool is_server = false;
  std::string interface;
  std::string local_stage;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.workers, self.members_of_each, self.first_machine, self.first_worker,
                    self.io_threads, self.is_server, self.interface, self.local_stage);
  }
  auto kind() const { return std::tie(io_threads, is_server, interface, local_stage); }
};

template <typename Key>
uint32_t number_of(const Key& key, std::map<Key, uint32_t>& numbers) {
  return numbers.try_emplace(key, static_cast<uint32_t>(numbers.size())).first->second;
}

std::vector<OutlineEntry> outline_of(const std::vector<Member>& members) {
  std::map<std::string, uint32_t> machines;
  std::map<std::pair<uint32_t, int32_t>, uint32_t> numbers;
  std::vector<OutlineEntry> workers;
  for (const Member& member : members) {
    const uint32_t machine = number_of(member.machine, machines);
    const OutlineEntry own{1,
                           1,
                           machine,
                           number_of({machine, member.worker_id}, numbers),
                           static_cast<uint32_t>(member.addresses.size()),
                           member.is_server,
                           member.interface,
                           member.local_stage};
    if (!workers.empty() && workers.back().first_worker == own.first_worker &&
        workers.back().kind() == own.kind()) {
      ++workers.back().members_of_each;
    } else {
      workers.push_back(own);
    }
  }
  std::vector<OutlineEntry> entries;
  for (const OutlineEntry& next : workers) {
    OutlineEntry* const entry = entries.empty() ? nullptr : &entries.back();
    if (entry != nullptr && entry->kind() == next.kind() &&
        entry->members_of_each == next.members_of_each &&
        entry->first_machine + entry->workers == next.first_machine &&
        entry->first_worker + entry->workers == next.first_worker) {
      ++entry->workers;
    } else {
      entries.push_back(next);
    }
  }
  return entries;
}

// The ranks must come before the servers.
void add_members_of(const OutlineEntry& entry, std::vector<Member>& members) {
  if (members.size() + uint64_t{entry.workers} * entry.members_of_each > kMaxMembers ||
      entry.members_of_each == 0 || entry.io_threads == 0 || entry.io_threads > kMaxIoThreads ||
      (members.empty() ? entry.is_server : members.back().is_server && !entry.is_server)) {
    throw Garbled();
  }
  Member member;
  member.is_server = entry.is_server;
  member.addresses.resize(entry.io_threads);
  member.interface = entry.interface;
  member.local_stage = entry.local_stage;
  for (uint32_t worker = 0; worker < entry.workers; ++worker) {
    member.machine = "machine " + std::to_string(entry.first_machine + worker);
    member.worker_id = static_cast<int32_t>(entry.first_worker + worker);
    for (uint32_t i = 0; i < entry.members_of_each; ++i) {
      const bool is_first = members.empty() || members.back().is_server != entry.is_server;
      member.rank = is_first ? 0 : members.back().rank + 1;
      members.push_back(member);
    }
  }
}

template <typename T>
std::vector<Buffer> in_pieces(const std::vector<T>& items, Pool& pool) {
  std::vector<Buffer> pieces;
  for (size_t next = 0; next < items.size();) {
    Writer piece;
    while (next < items.size() && piece.size() < kMaxPayload / 2) piece.put(items[next++]);
    pieces.push_back(piece.finish(pool));
  }
  return pieces;
}

template <typename T>
void read_all(Reader reader, std::vector<T>& items) {
  while (reader.left() != 0) items.push_back(reader.get<T>());
}

// The size of a member's site, and its place there.
std::pair<uint32_t, uint32_t> place_of(const Topology& topology, uint32_t roster_index) {
  const Endpoint& first = topology.endpoints()[topology.endpoint_of(roster_index, 0)];
  return {topology.sites()[first.site].size(), first.local_index};
}

// The endpoints, at all sites, that own a stripe of which this member owns one too.
std::vector<uint32_t> counterparts_of(const Topology& topology, uint32_t roster_index) {
  const auto [site_size, local_index] = place_of(topology, roster_index);
  std::vector<uint32_t> endpoints;
  for (const Site& site : topology.sites()) {
    std::set<uint32_t> owners;
    for (uint32_t stripe = local_index; stripe < topology.stripes(); stripe += site_size) {
      owners.insert(site.owner(stripe));
    }
    endpoints.insert(endpoints.end(), owners.begin(), owners.end());
  }
  return endpoints;
}

// An address is written as the number of characters that it shares with the one before it, the
// number of its other characters, and those.
void put_address(const std::string& address, const std::string& before, Writer& writer) {
  const auto rest = std::mismatch(address.begin(), address.end(), before.begin(), before.end());
  writer.put(static_cast<uint8_t>(rest.first - address.begin()));
  writer.put(static_cast<uint8_t>(address.end() - rest.first));
  std::for_each(rest.first, address.end(), [&](char character) { writer.put(character); });
}

// A piece begins with the index in `counterparts` of its first address.
void read_addresses(Reader reader, const Topology& topology,
                    const std::vector<uint32_t>& counterparts, std::vector<Member>& members) {
  std::string address;
  for (size_t index = reader.get<uint32_t>(); reader.left() != 0; ++index) {
    if (index >= counterparts.size()) throw Garbled();
    address.resize(reader.get<uint8_t>());
    for (auto left = reader.get<uint8_t>(); left != 0; --left) address += reader.get<char>();
    const uint32_t endpoint = counterparts[index];
    Member& member = members[topology.roster_index_of(endpoint)];
    member.addresses[topology.endpoints()[endpoint].io_thread].network = address;
    if (member.location.empty()) member.location = ip_of(address);
  }
}

void put_in_place(const std::vector<Member>& in_full, std::vector<Member>& members) {
  const auto ranks = static_cast<size_t>(
      std::count_if(members.begin(), members.end(), [](auto& one) { return !one.is_server; }));
  for (const Member& member : in_full) {
    const size_t index = member.roster_index(ranks);
    if (index >= members.size() || members[index].is_server != member.is_server ||
        members[index].addresses.size() != member.addresses.size()) {
      throw Garbled();
    }
    members[index] = member;
  }
}

}  // namespace

Briefer::Briefer(Roster roster, bool shared_memory, std::vector<std::string> keepers, Pool& pool)
    : roster_(std::move(roster)),
      topology_(roster_, shared_memory),
      keepers_(std::move(keepers)),
      pool_(pool),
      outline_(in_pieces(outline_of(roster_.members), pool)) {
  for (const Member& member : roster_.members) machines_[member.machine].push_back(member);
}

const std::vector<Buffer>& Briefer::members_on(const std::string& machine) {
  std::vector<Buffer>& pieces = machine_pieces_[machine];
  if (pieces.empty()) pieces = in_pieces(machines_.at(machine), pool_);
  return pieces;
}

const std::vector<Briefer::AddressPiece>& Briefer::addresses_for(uint32_t roster_index) {
  std::vector<AddressPiece>& pieces = addresses_[place_of(topology_, roster_index)];
  if (!pieces.empty()) return pieces;
  const std::vector<uint32_t> endpoints = counterparts_of(topology_, roster_index);
  for (uint32_t next = 0; next < endpoints.size();) {
    Writer piece(next);
    for (std::string before; next < endpoints.size() && piece.size() < kAddressPieceBytes; ++next) {
      const uint32_t io_thread = topology_.endpoints()[endpoints[next]].io_thread;
      const std::string& address =
          topology_.member_at(endpoints[next]).addresses[io_thread].network;
      put_address(address, std::exchange(before, address), piece);
    }
    pieces.push_back({endpoints[next - 1], piece.finish(pool_)});
  }
  return pieces;
}

// Of two endpoints, the one with the lower number dials. So a server needs no address at all.
void Briefer::send(Link& link, uint32_t roster_index, bool is_keeper) {
  const auto send_all = [&](Control type, const std::vector<Buffer>& pieces) {
    for (const Buffer& piece : pieces) Channel::send_payload(link, type, piece);
  };
  const Member& member = roster_.members[roster_index];
  send_all(Control::kOutline, outline_);
  send_all(Control::kMembers, members_on(member.machine));
  if (!member.is_server && machines_.size() > 1) {
    for (const AddressPiece& piece : addresses_for(roster_index)) {
      if (piece.last_endpoint <= topology_.endpoint_of(roster_index, 0)) continue;
      Channel::send_payload(link, Control::kAddresses, piece.payload);
    }
  }
  if (is_keeper) {
    if (whole_.empty()) whole_ = in_pieces(roster_.members, pool_);
    send_all(Control::kWholeRoster, whole_);
  }
  const Writer end(roster_.job, roster_.generation, roster_index, keepers_);
  Channel::send_payload(link, Control::kRosterEnd, end.finish(pool_));
}

bool BriefingReader::add(Control type, const Buffer& payload) {
  const bool is_part = type == Control::kOutline || type == Control::kMembers ||
                       type == Control::kAddresses || type == Control::kWholeRoster;
  if (is_part) pieces_.emplace_back(type, payload);
  return is_part;
}

Briefing BriefingReader::finish(Reader& end, bool shared_memory) {
  Briefing briefing;
  Roster& roster = briefing.roster;
  roster.job = end.get<uint64_t>();
  roster.generation = end.get<uint32_t>();
  briefing.own_index = end.get<uint32_t>();
  briefing.keepers = end.get<std::vector<std::string>>();
  const auto pieces = std::exchange(pieces_, {});
  std::vector<OutlineEntry> outline;
  std::vector<Member> neighbours;
  for (const auto& [type, payload] : pieces) {
    if (type == Control::kOutline) read_all(Reader(payload), outline);
    if (type == Control::kMembers) read_all(Reader(payload), neighbours);
    if (type == Control::kWholeRoster) read_all(Reader(payload), briefing.whole);
  }
  for (const OutlineEntry& entry : outline) add_members_of(entry, roster.members);
  if (briefing.own_index >= roster.members.size()) throw Garbled();
  put_in_place(neighbours, roster.members);
  const Topology topology(roster, shared_memory);
  const std::vector<uint32_t> counterparts = counterparts_of(topology, briefing.own_index);
  for (const auto& [type, payload] : pieces) {
    if (type != Control::kAddresses) continue;
    read_addresses(Reader(payload), topology, counterparts, roster.members);
  }
  return briefing;
}

}  // namespace bps

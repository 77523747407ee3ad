// A mesh is one endpoint's links to its peers. It sends to any of them by endpoint number.
//
// The mesh uses shared memory for peers on its machine and the job's van for the others, and it
// queues what the endpoint sends to itself. It cuts large payloads into fragments. A new link
// starts with a hello and three pings, which prove the link and measure its round trip.
//
// The endpoint's I/O thread owns the mesh. Only the constructor, address() and the destructor run
// on another thread, before the I/O thread starts or after it has ended.
#pragma once

#include <deque>
#include <unordered_map>

#include "ps_core/failure.h"
#include "ps_core/protocol/header.h"
#include "ps_core/telemetry/traffic.h"
#include "ps_core/topology/topology.h"
#include "ps_core/van_pair.h"

namespace bps {

class Mesh final : Receiver {
 public:
  // Receives the mesh's events. `from` is the sender's endpoint.
  class Handler {
   public:
    virtual ~Handler() = default;
    // Where the payload of that message should land. May be empty, and may be ignored. Earlier
    // messages may still be on their way.
    virtual Buffer destination(uint32_t from, const Header& header) = 0;
    // May throw Garbled, which closes the link.
    virtual void on_message(uint32_t from, const Header& header, Buffer payload) = 0;
    // Every link works, and its round trip is known. Called once.
    virtual void on_connected() = 0;
    virtual void on_broken(const BrokenLink& link) = 0;
  };

  // Starts to listen, so that address() can go into the roster.
  Mesh(Poller& poller, Pool& pool, const VanOptions& options, const std::string& listen_address);
  const EndpointAddress& address() const { return address_; }

  // Starts to make the links of the endpoint `self`. The references must outlive the mesh's use.
  void connect(const Topology& topology, uint32_t self, Handler& handler, Traffic& traffic);
  // The payload may have up to kMaxEncodedChunk bytes.
  void send(uint32_t endpoint, const Header& header, Buffer payload = {});
  // These are Van::share(), for several ranks of this host and for several other hosts.
  Buffer share_on_host(Buffer payload) const { return vans_.local->share(std::move(payload)); }
  Buffer share_on_network(Buffer payload) const;
  // Closes the links to a lost server. Nothing more goes to that server or is taken from it.
  void drop(uint32_t roster_index);
  // Starts to make the links to a lost server's replacement. It never connects to a host itself.
  void link_to(uint32_t roster_index, const Member& replacement);
  // Returns true while some links are unproven, and reports the peers that take too long.
  bool watch_connecting();
  // These three are as in Van.
  bool progress();
  bool arm();
  bool drives_device() const { return vans_.network != nullptr && vans_.network->drives_device(); }

  // Seconds to the farthest peer and back, on empty links.
  double round_trip() const { return round_trip_; }
  // Pings the farthest peer again. Call it when the links are likely to be empty.
  void recheck_round_trip();
  // The counters of the link to `endpoint`. Null unless that link goes through the network.
  Traffic::Counters* traffic_with(uint32_t endpoint) const;
  // Records for `bps status` how long a chunk took to go to `endpoint` and to come back.
  void note_transit(uint32_t endpoint, double seconds);

 private:
  struct Peer {
    std::shared_ptr<Link> link;  // Null until a peer that has to connect has done so.
    std::string address;
    uint16_t server_version = 0;
    Traffic::Counters* counters = nullptr;  // Null for a peer behind shared memory.
    double deadline = 0;    // For the first pongs. 0 once they came, or the link was reported.
    double round_trip = 0;  // The shortest that was seen.
    double pinged_at = 0;   // 0 unless a ping is unanswered.
    int pongs = 0;
    std::vector<Header> unsent;  // Messages that wait until `link` exists.
    Buffer reassembly;           // A payload that is arriving in fragments.
    size_t reassembled = 0;      // How many of its bytes have arrived.
  };

  Buffer destination(Link& link, const Label& label, size_t size) override;
  Buffer destination_in_advance(Link& link, const Label& label, size_t size) override;
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  Buffer room_for_fragment(Peer& peer, Fragment fragment, size_t size);
  void add_peer(uint32_t endpoint, const Member& member);
  void on_first_message(Link& link, const Header& header);
  void ping(uint32_t endpoint);
  void on_pong(uint32_t endpoint);
  void find_farthest();

  Pool& pool_;
  VanPair vans_;
  EndpointAddress address_;
  double timeout_;  // For the first pongs.
  bool is_connecting_ = true;
  double next_watch_ = 0;

  const Topology* topology_ = nullptr;
  Handler* handler_ = nullptr;
  Traffic* traffic_ = nullptr;
  uint32_t self_ = 0;
  std::unordered_map<uint32_t, Peer> peers_;  // By endpoint, which is also the link's tag.
  size_t unproven_ = 0;                       // Peers that have not answered the first pings.
  uint32_t farthest_ = 0;
  double round_trip_ = 0;
  double next_recheck_ = 0;
  std::deque<std::pair<Header, Buffer>> to_self_;
};

}  // namespace bps

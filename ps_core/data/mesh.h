// One endpoint's links to its peers, over whichever vans reach them, and to itself.
#pragma once

#include <deque>
#include <unordered_map>

#include "ps_core/data/header.h"
#include "ps_core/data/topology.h"
#include "ps_core/failure.h"
#include "ps_core/watch/traffic.h"

namespace bps {

struct MeshOptions {
  std::string van;
  std::string network_address;  // Where to listen. Empty in a job on one machine.
  double timeout;
  DeviceOptions devices;
  std::string key;
};

class Mesh final : Receiver {
 public:
  class Handler {
   public:
    virtual ~Handler() = default;
    virtual Buffer destination(uint32_t from, const Header& header) = 0;
    // May throw Garbled.
    virtual void on_message(uint32_t from, const Header& header, Buffer payload) = 0;
    virtual void on_connected() = 0;  // Every link works, and its round trip is known.
    virtual void on_broken(const BrokenLink& link) = 0;
  };

  Mesh(Poller& poller, Pool& pool, const MeshOptions& options);
  const LaneAddress& address() const { return address_; }

  void connect(const Topology& topology, uint32_t self, Handler& handler, Traffic& traffic);
  // A payload may have up to kMaxParcel bytes.
  void send(uint32_t endpoint, const Header& header, Buffer payload = {});
  // Nothing more goes to that server, and nothing more is taken from it.
  void drop(uint32_t seat);
  void link_to(uint32_t seat, const Member& replacement);
  // While some links are unproven: reports peers that take too long, and returns true. Once all
  // work, the endpoint stops listening: it is the hosts that connect to a replacement.
  bool watch_connecting();
  bool progress();  // These two are as a van's.
  bool arm();

  // Seconds to the farthest peer and back, on empty links.
  double round_trip() const { return round_trip_; }
  void recheck_round_trip();  // For a moment when the links are likely to be empty.
  void note_transit(uint32_t endpoint, double seconds);  // Of a chunk, there and back.

 private:
  struct Peer {
    std::shared_ptr<Link> link;
    std::string address;
    uint16_t epoch = 0;
    Traffic::Counters* counters = nullptr;  // Unless it is reached through shared memory.
    double deadline = 0;    // For its first pongs. Zero after them, and once it is reported.
    double round_trip = 0;  // The shortest seen.
    double pinged_at = 0;   // Zero unless a ping is on its way.
    int pongs = 0;
    std::vector<Header> early;  // For an end that has yet to connect.
    Buffer large;               // A payload that is coming in fragments,
    size_t filled = 0;          // and how much of it is there.
  };

  Buffer destination(Link& link, const Label& label, size_t size) override;
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  Buffer room_for_fragment(Peer& peer, const Header& header, size_t size);
  void add_peer(uint32_t endpoint, const Member& member);
  void greet(Link& link, const Header& hello);
  void ping(uint32_t endpoint);
  void on_pong(uint32_t endpoint);
  void find_farthest();

  Pool& pool_;
  std::unique_ptr<Van> local_;
  std::unique_ptr<Van> network_;
  LaneAddress address_;
  double timeout_;
  bool listening_ = true;
  double next_watch_ = 0;

  const Topology* topology_ = nullptr;
  Handler* handler_ = nullptr;
  Traffic* traffic_ = nullptr;
  uint32_t self_ = 0;
  std::unordered_map<uint32_t, Peer> peers_;  // A link's tag is its key here.
  size_t unmeasured_ = 0;
  uint32_t farthest_ = 0;
  double round_trip_ = 0;
  double next_recheck_ = 0;
  std::deque<std::pair<Header, Buffer>> to_self_;
};

}  // namespace bps

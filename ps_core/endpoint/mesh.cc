#include "ps_core/endpoint/mesh.h"

#include "ps_core/coding/large_buffer.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr int kFirstPings = 3;
// A van gives a link up this much sooner than the mesh, since it knows more about the cause.
constexpr double kVansLeadSeconds = 0.5;
constexpr double kRecheckSeconds = 0.1;

}  // namespace

Mesh::Mesh(Poller& poller, Pool& pool, const VanOptions& options, const std::string& listen_address)
    : pool_(pool),
      vans_(poller, pool, *this, options),
      address_(vans_.listen(listen_address)),
      timeout_(options.timeout + kHealingSeconds + kVansLeadSeconds) {}

void Mesh::connect(const Topology& topology, uint32_t self, Handler& handler, Traffic& traffic) {
  topology_ = &topology;
  handler_ = &handler;
  traffic_ = &traffic;
  self_ = self;
  for (const uint32_t peer : topology.peers_of(self)) add_peer(peer, topology.member_at(peer));
}

// Of two endpoints, the one with the lower number connects.
void Mesh::add_peer(uint32_t endpoint, const Member& member) {
  const bool shares_memory = topology_->share_memory(self_, endpoint, member);
  const EndpointAddress& address = member.addresses.at(topology_->endpoints()[endpoint].io_thread);
  Peer& peer = peers_[endpoint];
  peer.address = shares_memory ? address.local : address.network;
  peer.server_version = member.server_version;
  if (!shares_memory) peer.counters = &traffic_->with(topology_->endpoints()[endpoint].site);
  ++unproven_;
  if (endpoint < self_) return;
  Van* van = shares_memory ? vans_.local.get() : vans_.network.get();
  if (van == nullptr) {
    throw Failure(Cause::kConfig,
                  "The ranks of one worker must run on one machine, in one "
                  "network namespace and as one user.");
  }
  peer.deadline = now() + timeout_;
  peer.link = van->connect(peer.address);
  peer.link->tag = static_cast<int>(endpoint);
  send(endpoint, Hello{topology_->job(), self_, member.server_version}.header());
  ping(endpoint);
}

void Mesh::drop(uint32_t roster_index) {
  for (auto peer = peers_.begin(); peer != peers_.end();) {
    if (topology_->roster_index_of(peer->first) != roster_index) {
      ++peer;
      continue;
    }
    if (peer->second.link != nullptr) peer->second.link->close();
    if (peer->second.pongs < kFirstPings) --unproven_;
    peer = peers_.erase(peer);
  }
  find_farthest();
}

void Mesh::link_to(uint32_t roster_index, const Member& replacement) {
  for (const uint32_t peer : topology_->peers_of(self_)) {
    if (topology_->roster_index_of(peer) == roster_index) add_peer(peer, replacement);
  }
}

bool Mesh::watch_connecting() {
  if (unproven_ != 0) {
    const double time = now();
    if (time < next_watch_) return true;
    next_watch_ = time + kRecheckSeconds;
    for (const auto& [endpoint, peer] : peers_) {
      if (peer.deadline == 0 || awake_since(peer.deadline - timeout_) < timeout_) continue;
      on_closed(*peer.link, "no answer in " + seconds_text(timeout_));
    }
  } else if (std::exchange(is_connecting_, false)) {
    handler_->on_connected();
  }
  return unproven_ != 0;
}

// An accepted link must start with the hello of a peer that has no link yet.
void Mesh::on_first_message(Link& link, const Header& header) {
  const Hello hello = Hello::of(header);
  const auto peer = peers_.find(hello.sender);
  if (header.message != Message::kHello || hello.job != topology_->job() ||
      hello.server_version != topology_->member_at(self_).server_version || peer == peers_.end() ||
      peer->second.link != nullptr) {
    link.close();
    return;
  }
  link.tag = static_cast<int>(hello.sender);
  peer->second.link = link.shared_from_this();
  peer->second.deadline = now() + timeout_;
  for (const Header& unsent : std::exchange(peer->second.unsent, {})) send(hello.sender, unsent);
  ping(hello.sender);
}

void Mesh::send(uint32_t endpoint, const Header& header, Buffer payload) {
  if (endpoint == self_) {
    to_self_.emplace_back(header, std::move(payload));
    return;
  }
  const auto peer = peers_.find(endpoint);
  if (peer == peers_.end()) throw Garbled();  // Some peer gave a Route that leads nowhere.
  if (peer->second.link == nullptr) {
    // A server may be lost before the job has started. No other message is due that early.
    if (header.message != Message::kReplayDone) throw Garbled();
    return peer->second.unsent.push_back(header);
  }
  if (auto* counters = peer->second.counters) counters->sent.add(sizeof(Label) + payload.size());
  if (payload.size() > kMaxPayload) {
    for (size_t at = 0; at < payload.size(); at += kMaxPayload) {
      peer->second.link->send(Fragment{payload.size(), at}.header().label(),
                              payload.slice(at, std::min(kMaxPayload, payload.size() - at)));
    }
    payload = Buffer();
  }
  peer->second.link->send(header.label(), std::move(payload));
}

Buffer Mesh::share_on_network(Buffer payload) const {
  return payload.size() <= kMaxPayload ? vans_.network->share(std::move(payload)) : payload;
}

bool Mesh::progress() {
  const bool called_handler = !to_self_.empty();
  while (!to_self_.empty()) {
    auto [header, payload] = std::move(to_self_.front());
    to_self_.pop_front();
    handler_->on_message(self_, header, std::move(payload));
  }
  return vans_.progress() || called_handler;
}

bool Mesh::arm() { return to_self_.empty() && vans_.arm(); }

Buffer Mesh::destination(Link& link, const Label& label, size_t size) {
  if (link.tag < 0) return {};
  const Header header = Header::from(label);
  const auto from = static_cast<uint32_t>(link.tag);
  Buffer wanted = header.message == Message::kFragment
                      ? room_for_fragment(peers_.at(from), Fragment::of(header), size)
                      : handler_->destination(from, header);
  return wanted.size() == size ? wanted : Buffer();
}

// A fragment's place depends on the messages before it.
Buffer Mesh::destination_in_advance(Link& link, const Label& label, size_t size) {
  if (Header::from(label).message == Message::kFragment) return {};
  return destination(link, label, size);
}

// Where a fragment of `size` bytes belongs. Empty unless it is the fragment that must come next.
Buffer Mesh::room_for_fragment(Peer& peer, Fragment fragment, size_t size) {
  const auto [total, offset] = fragment;
  const bool fits = total <= kMaxEncodedChunk && size <= total && offset <= total - size;
  if (!fits || offset != peer.reassembled) return {};
  if (peer.reassembly.empty()) peer.reassembly = take_any_size(pool_, total);
  return peer.reassembly.size() == total ? peer.reassembly.slice(peer.reassembled, size) : Buffer();
}

void Mesh::on_message(Link& link, const Label& label, Buffer payload) {
  const Header header = Header::from(label);
  if (link.tag < 0) return on_first_message(link, header);
  const auto from = static_cast<uint32_t>(link.tag);
  try {
    if (!is_known(header.op) || static_cast<size_t>(header.dtype) >= kDTypes) throw Garbled();
    if (header.message == Message::kPing) return send(from, header.as(Message::kPong));
    if (header.message == Message::kPong) return on_pong(from);
    Peer& peer = peers_.at(from);
    if (peer.counters != nullptr) peer.counters->received.add(sizeof(Label) + payload.size());
    if (header.message == Message::kFragment) {
      const Buffer room = room_for_fragment(peer, Fragment::of(header), payload.size());
      if (room.empty()) throw Garbled();
      if (room.data() != payload.data()) std::memcpy(room.data(), payload.data(), room.size());
      peer.reassembled += room.size();
      return;
    }
    if (peer.reassembled != 0) {  // The fragments were this message's payload.
      if (std::exchange(peer.reassembled, 0) != peer.reassembly.size()) throw Garbled();
      payload = std::exchange(peer.reassembly, {});
    }
    handler_->on_message(from, header, std::move(payload));
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void Mesh::on_closed(Link& link, const std::string& reason) {
  if (link.tag < 0) return;
  const auto endpoint = static_cast<uint32_t>(link.tag);
  Peer& peer = peers_.at(endpoint);
  peer.deadline = 0;
  handler_->on_broken({topology_->roster_index_of(endpoint), peer.server_version, peer.pongs != 0,
                       peer.address, reason});
}

void Mesh::ping(uint32_t endpoint) {
  peers_.at(endpoint).pinged_at = now();
  send(endpoint, Header{Message::kPing});
}

void Mesh::on_pong(uint32_t endpoint) {
  Peer& peer = peers_.at(endpoint);
  if (peer.pinged_at == 0) throw Garbled();
  const double seconds = now() - std::exchange(peer.pinged_at, 0);
  if (peer.pongs == 0 || seconds < peer.round_trip) peer.round_trip = seconds;
  if (peer.pongs == kFirstPings) return find_farthest();  // This was a recheck.
  if (++peer.pongs < kFirstPings) return ping(endpoint);
  peer.deadline = 0;
  if (--unproven_ == 0) find_farthest();
}

Traffic::Counters* Mesh::traffic_with(uint32_t endpoint) const {
  const auto peer = peers_.find(endpoint);
  return peer != peers_.end() ? peer->second.counters : nullptr;
}

void Mesh::note_transit(uint32_t endpoint, double seconds) {
  const auto peer = peers_.find(endpoint);
  if (peer == peers_.end() || peer->second.counters == nullptr) return;
  const double queued = std::max(seconds - peer->second.round_trip, 0.0);
  peer->second.counters->chunks.add(1);
  peer->second.counters->queued_ns.add(static_cast<uint64_t>(queued * 1e9));
}

void Mesh::find_farthest() {
  round_trip_ = 0;
  for (const auto& [endpoint, peer] : peers_) {
    if (peer.round_trip < round_trip_) continue;
    round_trip_ = peer.round_trip;
    farthest_ = endpoint;
  }
}

// The first pings compete with the start-up of every process, so a peer may only seem to be far.
void Mesh::recheck_round_trip() {
  const auto peer = peers_.find(farthest_);
  if (peer == peers_.end() || peer->second.pinged_at != 0 || now() < next_recheck_) return;
  next_recheck_ = now() + kRecheckSeconds;
  ping(farthest_);
}

}  // namespace bps

#include "transports/rdma/connection.h"

#include <cmath>

#include "transports/rdma/devices.h"
#include "transports/reasons.h"

namespace bps::rdma {
namespace {

struct ProposedPath {
  uint32_t rail;  // The connecting end's.
  std::string port;
  std::string address;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.rail, self.port, self.address);
  }
};

std::string describe(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(port.name + " (" + port.kind + ")");
  return joined(names);
}

}  // namespace

Connection::Connection(Shared& shared, uint32_t id, std::shared_ptr<Link> tcp_link)
    : shared_(shared),
      key_{id, random_id()},
      tcp_link_(std::move(tcp_link)),
      stream_(std::make_unique<Stream>(*shared.hub, shared.context, *this, id)) {}

template <typename... T>
void Connection::signal(Signal type, const T&... fields) {
  tcp_link_->send(Label{static_cast<std::byte>(type)},
                  Writer(fields...).finish(shared_.context.pool));
}

void Connection::schedule() {
  if (std::exchange(scheduled_, true)) return;
  shared_.due.push_back(std::static_pointer_cast<Connection>(shared_from_this()));
}

void Connection::send(const Label& label, Buffer payload) {
  if (state_ >= State::kLeaving) return;
  stream_->queue(label, std::move(payload));
  schedule();
}

LinkEnd Connection::own_end() const { return {shared_.hub->ports(), shared_.hub->links, id()}; }

void Connection::send_hello() {
  signal(Signal::kHello, key_, own_end());
  state_ = State::kHelloSent;
  schedule();
}

void Connection::on_tcp_message(const Label& label, Buffer payload) {
  if (gone()) return;
  Reader reader(std::move(payload));
  stalled_ = {};
  schedule();
  try {
    on_signal(static_cast<Signal>(label[0]), reader);
  } catch (const std::runtime_error& error) {
    fail(explain(error));
  }
}

void Connection::on_signal(Signal type, Reader& reader) {
  if (type == Signal::kGoodbye) {
    const auto posted = reader.get<uint64_t>();
    const auto reason = reader.get<std::string>();
    if (!ending_) ending_ = {posted, reason.empty() ? kHungUp : reason};
  } else if (state_ == State::kLeaving) {
    return;
  } else if (type == Signal::kHello && state_ == State::kNew) {
    on_hello(reader);
  } else if (type == Signal::kProposal && state_ == State::kHelloSent) {
    on_proposal(reader);
  } else if (type == Signal::kConfirm && state_ == State::kProposed) {
    on_confirm(reader);
  } else if (type == Signal::kWake && state_ == State::kOpen) {
    peer_sends_ = true;
  } else if (type == Signal::kRest && state_ == State::kOpen) {
    peer_sends_ = false;
    rest_after_ = reader.get<uint64_t>();
  } else if (type == Signal::kRested && state_ == State::kOpen) {
    confirmed_ = reader.get<uint64_t>();
  } else {
    throw Garbled();
  }
}

void Connection::on_hello(Reader& reader) {
  peer_key_ = reader.get<LinkKey>();
  const auto their_end = reader.get<LinkEnd>();
  const LinkEnd our_end = own_end();
  const std::vector<Port>&ours = our_end.ports, &theirs = their_end.ports;
  if (theirs.size() > kMaxRails) throw Garbled();
  std::vector<Pair> pairs = pair_ports(our_end, their_end);
  if (pairs.empty()) {
    return fail("none of the ports " + describe(theirs) + " is of a kind with " + describe(ours) +
                ". BYTEPS_RDMA_DEVICES, BYTEPS_RDMA_GID_INDEX and FI_PROVIDER choose them");
  }
  pairs.insert(pairs.begin(), Pair(pairs[0]));  // For the packets.
  std::vector<ProposedPath> proposal;
  for (const Pair& pair : pairs) {
    const std::string& port = ours[pair.ours].name;
    proposal.push_back({pair.theirs, port, stream_->add_path(pair.ours).address()});
    path_names_.push_back(theirs[pair.theirs].name + " to " + port);
  }
  signal(Signal::kProposal, key_, proposal);
  state_ = State::kProposed;
}

void Connection::on_proposal(Reader& reader) {
  peer_key_ = reader.get<LinkKey>();
  const auto proposal = reader.get<std::vector<ProposedPath>>();
  if (proposal.size() < 2 || proposal.size() > kMaxPaths) throw Garbled();
  const Rails& rails = shared_.hub->rails();
  std::vector<std::string> addresses;
  for (const ProposedPath& proposed : proposal) {
    if (proposed.rail >= rails.size()) throw Garbled();
    Path& path = stream_->add_path(proposed.rail);
    path.connect(proposed.address);
    addresses.push_back(path.address());
    path_names_.push_back(rails[proposed.rail]->info.name + " to " + proposed.port);
  }
  shared_.hub->flush();  // The receives must be there before the peer may send.
  signal(Signal::kConfirm, addresses);
  stream_->start(peer_key_, false);
  state_ = State::kOpen;
}

void Connection::on_confirm(Reader& reader) {
  const auto addresses = reader.get<std::vector<std::string>>();
  if (addresses.size() != stream_->paths()) throw Garbled();
  for (size_t i = 0; i < addresses.size(); ++i) stream_->path(i).connect(addresses[i]);
  stream_->start(peer_key_, true);
  state_ = State::kOpen;
}

void Connection::on_tcp_closed(const std::string& reason) {
  if (gone()) return;
  tcp_closed_ = true;
  fail(reason);
}

void Connection::on_packet(const PacketHeader& header, const Buffer& records) {
  if (state_ != State::kOpen || header.secret != key_.secret) return;
  stalled_ = {};
  schedule();
  try {
    stream_->on_packet(header, records);
  } catch (const Garbled& error) {
    fail(error.what());
  }
}

void Connection::on_landed(const Landing& landing) {
  if (state_ != State::kOpen) return;
  stalled_ = {};
  schedule();
  stream_->on_landed(landing);
}

void Connection::on_path_failed(size_t path, const std::string& reason) {
  if (gone()) return;
  fail("the path from " + path_names_.at(path) + " failed: " + reason + ". " +
       shared_.hub->traits().advice);
}

// An earlier reason is kept, but the link stops waiting for arrivals.
void Connection::fail(const std::string& reason) {
  if (!ending_) ending_ = {0, reason.substr(0, reason.find_last_not_of('.') + 1)};
  ending_->after_arrivals = 0;
  schedule();
}

void Connection::close() {
  if (state_ >= State::kLeaving) return;
  leave("");
  shared_.tcp_van->progress();  // The peer must hear of it even if this thread never polls again.
}

// The paths of a link that is closed in good order stay until the peer has received all that was
// posted, and hangs up. But no tensor waits for that, since the peer may be frozen.
void Connection::leave(const std::string& reason) {
  stream_->drop_messages();
  const bool keeps_paths = reason.empty() && !stream_->holds_tensors();
  signal(Signal::kGoodbye, keeps_paths ? stream_->posted() : uint64_t{0}, reason);
  if (!keeps_paths) stream_->drop_paths();
  state_ = State::kLeaving;
  stalled_ = {};
  schedule();
}

void Connection::abandon() {
  if (gone()) return;
  state_ = State::kGone;
  scheduled_ = true;  // It is never scheduled again, since a link may outlive its van.
  stream_.reset();
  tcp_link_->close();
}

bool Connection::deliver() {
  if (gone()) return false;
  Receiver& receiver = shared_.context.receiver;
  bool called = false;
  while (state_ == State::kOpen && stream_->deliver_next()) called = true;
  if (!ending_) return called;
  if (state_ == State::kLeaving) {
    abandon();
    return called;
  }
  if (stream_->arrived() < ending_->after_arrivals) return called;
  const std::string reason = ending_->reason;
  if (tcp_closed_) {
    abandon();
  } else {
    ending_.reset();
    leave(reason);
  }
  receiver.on_closed(*this, reason);
  return true;
}

Stream::Turn Connection::transmit(Clock::time_point now) {
  if (gone()) return Stream::Turn::kDone;
  scheduled_ = false;
  // The end may have come during another link's callback, after this one's turn to deliver.
  if (ending_ && (state_ == State::kLeaving || stream_->arrived() >= ending_->after_arrivals))
    schedule();
  if (state_ != State::kOpen || ending_) return Stream::Turn::kDone;
  if (rest_after_ && stream_->arrived() >= *rest_after_) {
    signal(Signal::kRested, *rest_after_);
    rest_after_.reset();
  }
  const uint64_t before = stream_->posted();
  const Stream::Turn turn = stream_->transmit();
  if (stream_->posted() != before) {
    last_post_ = now;
    if (shared_.hub->polled() && !std::exchange(peer_polls_, true)) signal(Signal::kWake);
  }
  return turn;
}

std::string Connection::silence_problem() const {
  const auto seconds = std::lround(std::chrono::duration<double>(stalled_).count());
  const std::string time = " in " + std::to_string(seconds) + " s";
  if (state_ != State::kOpen) return "no answer" + time;
  return "nothing got through" + time + " from " +
         joined({path_names_.begin() + 1, path_names_.end()}) + ". " + shared_.hub->traits().advice;
}

Connection::Need Connection::review(Clock::time_point now, Clock::duration elapsed,
                                    Clock::duration pause) {
  if (gone()) return Need::kNothing;
  const bool open = state_ == State::kOpen;
  const bool polled = shared_.hub->polled() && state_ >= State::kOpen;
  // A completion may need the peer to poll for longer than the arrival does.
  if (open && peer_polls_ && stream_->idle() && now - last_post_ >= pause) {
    peer_polls_ = false;
    signal(Signal::kRest, stream_->posted());
  }
  const bool waiting = !open || !stream_->proven() || !stream_->idle() || ending_ ||
                       (polled && !peer_polls_ && confirmed_ != stream_->posted());
  stalled_ = waiting ? stalled_ + elapsed : Clock::duration();
  // A link with untried paths times out in half the time, before its user does, who knows less
  // about the cause.
  const double limit = shared_.context.timeout_seconds / (open && !stream_->proven() ? 2 : 1);
  if (std::chrono::duration<double>(stalled_).count() > limit) fail(silence_problem());
  if (polled && (waiting || peer_polls_ || peer_sends_ || rest_after_)) return Need::kPolling;
  return waiting ? Need::kWatching : Need::kNothing;
}

}  // namespace bps::rdma

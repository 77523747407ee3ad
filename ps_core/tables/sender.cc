#include "ps_core/tables/sender.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/wire.h"

namespace bps {
namespace {

// The bytes that one queue may have in flight to all holders, and to one, unless the links need
// more. A holder with nothing in flight may always get a request, unless that is late.
constexpr size_t kWindowBytes = size_t{2} << 20;
constexpr size_t kHolderWindowBytes = size_t{1} << 20;
// A lookup's ids may have to queue behind this much.
constexpr size_t kLateWindowBytes = size_t{768} << 10;

}  // namespace

Sender::Sender(Owner& owner, Poller& poller, const VanOptions& options, SenderIdentity identity)
    : owner_(owner),
      identity_(std::move(identity)),
      timeout_(options.timeout),
      vans_(poller, pool_, *this, options) {}

void Sender::on_news(const HolderNews& news) {
  bool is_known = false;
  for (uint32_t holder = 0; holder < peers_.size(); ++holder) {
    if (peers_[holder].process != news.process) continue;
    is_known = true;
    if (news.state == HolderNews::kLost) lose(holder);
  }
  if (is_known) return;
  const bool is_local = news.host == identity_.host || vans_.network == nullptr;
  for (const EndpointAddress& address : news.addresses) {
    peers_.push_back({news.process, is_local ? address.local : address.network, is_local,
                      news.state == HolderNews::kLost});
  }
}

Sender::Queue Sender::queue_of(const TableCall& call) {
  if (call.is_late) return kLateWrites;
  if (call.header.request == TableRequest::kVote) return kVotes;
  return call.only_reads() ? kReads : kWrites;
}

void Sender::start(const std::shared_ptr<TableCall>& call) {
  const Queue queue = queue_of(*call);
  // This step has to wait until the last step's late writes have arrived. So they go ahead of this
  // offer. Behind it, they would keep the next lookup from overlapping with the offer.
  if (queue == kWrites && call->header.request == TableRequest::kOffer) hurry(call->spec->key);
  call->answers.resize(call->routes.size());
  call->unfinished = 1;
  for (size_t route = 0; route < call->routes.size(); ++route) {
    CallCursor cursor{route};
    if (!call->advance(cursor)) continue;
    Peer& peer = peers_.at(call->routes[route].holder);
    if (peer.is_lost) {
      call->has_lost_a_holder = true;
      continue;
    }
    peer.queues[queue].push_back({call, cursor});
    ++waiting_[queue];
    ++call->unfinished;
  }
  finish_one(*call);
}

void Sender::hurry(std::optional<uint64_t> table) {
  for (Peer& peer : peers_) {
    std::deque<Waiting>& late = peer.queues[kLateWrites];
    const auto hurried = std::stable_partition(late.begin(), late.end(), [&](const Waiting& one) {
      return table && one.call->spec->key != *table;
    });
    const auto count = static_cast<size_t>(late.end() - hurried);
    std::move(hurried, late.end(), std::back_inserter(peer.queues[kWrites]));
    late.erase(hurried, late.end());
    waiting_[kWrites] += count;
    waiting_[kLateWrites] -= count;
  }
}

void Sender::poll() {
  pump();
  watch_silence();
  vans_.poll(std::chrono::milliseconds(sent_.empty() ? 10000 : 200));
}

// The holders get one request each in turn. Each rank begins with another one.
void Sender::pump() {
  const auto holders = static_cast<uint32_t>(peers_.size());
  for (const Queue queue : kQueues) {
    if (queue == kLateWrites && waiting_[kWrites] + in_flight_[kWrites] != 0) return;
    for (uint32_t passed_over = 0; waiting_[queue] != 0 && passed_over < holders;) {
      const uint32_t holder = (identity_.rank + turn_[queue]++) % holders;
      passed_over = send_next(holder, queue) ? 0 : passed_over + 1;
    }
  }
}

bool Sender::has_room(const Peer& peer, Queue queue) const {
  // Late writes have the same round trip as the reads that run beside them. With a smaller window
  // than those, they would leave the uplink idle.
  if (queue == kLateWrites) {
    return in_flight_[queue] < std::max(kLateWindowBytes, in_flight_[kReads]);
  }
  if (queue == kVotes || peer.in_flight[queue] == 0) return true;
  return in_flight_[queue] < std::max(kWindowBytes, meter_.needed()) &&
         peer.in_flight[queue] < std::max(kHolderWindowBytes, meter_.needed());
}

bool Sender::send_next(uint32_t holder, Queue queue) {
  Peer& peer = peers_[holder];
  if (peer.queues[queue].empty() || !has_room(peer, queue)) return false;
  if (peer.link == nullptr) connect(holder);
  Waiting& waiting = peer.queues[queue].front();
  const std::shared_ptr<TableCall> call = waiting.call;
  if (call->header.request == TableRequest::kDrop) {
    peer.open_tables.erase(call->spec->key);
  } else if (std::exchange(peer.open_tables[call->spec->key], call->spec).lock() != call->spec) {
    peer.link->send(to_label(RequestHeader{TableRequest::kOpen}),
                    Writer(*call->spec).finish(pool_));
  }

  Buffer payload;
  CallPart part = call->cut(waiting.cursor, pool_, payload);
  part.header.id = next_id_++;
  if (!peer.is_local) TableTraffic::count(identity_.traffic->sent, payload.size());
  peer.link->send(to_label(part.header), std::move(payload));
  peer.in_flight[queue] += part.cost;
  in_flight_[queue] += part.cost;
  if (peer.unanswered++ == 0) peer.last_heard = now();
  const uint64_t id = part.header.id;
  sent_.emplace(id, Sent{call, std::move(part), holder, queue, now()});
  if (call->advance(waiting.cursor)) {
    ++call->unfinished;
  } else {
    peer.queues[queue].pop_front();
    --waiting_[queue];
  }
  return true;
}

void Sender::connect(uint32_t holder) {
  Peer& peer = peers_[holder];
  peer.link = (peer.is_local ? vans_.local : vans_.network)->connect(peer.address);
  peer.link->tag = static_cast<int>(holder);
  RequestHeader hello{TableRequest::kHello};
  hello.table = identity_.generation;
  hello.step = peer.is_local ? 0 : 1;
  hello.detail = identity_.rank;
  peer.link->send(to_label(hello), {});
}

void Sender::on_message(Link& link, const Label& label, Buffer payload) {
  const auto reply = load<ReplyHeader>(label.data());
  const auto holder = static_cast<uint32_t>(link.tag);
  Peer& peer = peers_.at(holder);
  peer.last_heard = now();
  if (!peer.is_local) TableTraffic::count(identity_.traffic->received, payload.size());
  owner_.on_room(holder, reply.room);
  if (reply.id == 0) return;
  try {
    const auto found = sent_.find(reply.id);
    if (found == sent_.end() || found->second.holder != holder) throw Garbled();
    TableCall& call = *found->second.call;
    if (reply.refusal == Refusal::kNone) {
      call.take_reply(found->second.part, payload);
    } else if (reply.refusal <= Refusal::kNoMark) {
      call.refusal = reply.refusal;
      call.refuser = holder;
    } else {
      throw Garbled();
    }
    if (!peer.is_local) meter_.record(found->second.part.cost, found->second.at, peer.last_heard);
    settle(sent_.extract(found).mapped());
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void Sender::settle(const Sent& sent) {
  Peer& peer = peers_[sent.holder];
  peer.in_flight[sent.queue] -= sent.part.cost;
  in_flight_[sent.queue] -= sent.part.cost;
  --peer.unanswered;
  finish_one(*sent.call);
}

void Sender::finish_one(TableCall& call) {
  if (--call.unfinished == 0) owner_.on_done(call);
}

// A rank must not give a holder up by itself, since the other ranks would go on reading from it.
void Sender::on_closed(Link& link, const std::string& reason) {
  Peer& peer = peers_.at(static_cast<size_t>(link.tag));
  if (!std::exchange(peer.is_reported, true)) owner_.on_unreachable(peer.process, reason);
}

void Sender::lose(uint32_t holder) {
  Peer& peer = peers_[holder];
  peer.is_lost = true;
  if (peer.link != nullptr) peer.link->close();
  for (const Queue queue : kQueues) {
    for (const Waiting& waiting : std::exchange(peer.queues[queue], {})) {
      --waiting_[queue];
      waiting.call->has_lost_a_holder = true;
      finish_one(*waiting.call);
    }
  }
  for (auto entry = sent_.begin(); entry != sent_.end();) {
    if (entry->second.holder != holder) {
      ++entry;
      continue;
    }
    entry->second.call->has_lost_a_holder = true;
    settle(entry->second);
    entry = sent_.erase(entry);
  }
}

// A holder whose requests are all parked is silent too, so it is pinged.
void Sender::watch_silence() {
  const double time = now();
  if (sent_.empty() || time < next_ping_) return;
  const double interval = heartbeat_seconds(timeout_);
  next_ping_ = time + interval;
  for (const Peer& peer : peers_) {
    if (peer.unanswered == 0) continue;
    const double silent = awake_since(peer.last_heard);
    if (silent > interval) peer.link->send(to_label(RequestHeader{TableRequest::kPing}), {});
    if (silent > timeout_ + kHealingSeconds + 2 * interval) {
      on_closed(*peer.link, "no answer in " + seconds_text(silent));
    }
  }
}

}  // namespace bps

#include "transports/rdma/stream.h"

#include <algorithm>
#include <cstring>

#include "transports/pool.h"

namespace bps::rdma {
namespace {

constexpr uint32_t kCredit = 16;
// A bare acknowledgement goes out for half of the credit, so at most two are on their way.
constexpr size_t kPacketsInFlight = kCredit + 2;
static_assert(kMaxPaths <= kCredit);

size_t packets_on(size_t path) { return path == 0 ? kPacketsInFlight : 1; }

}  // namespace

Stream::Stream(Hub& hub, const VanContext& context, Link& link, uint32_t id)
    : hub_(hub),
      pool_(context.pool),
      receiver_(context.receiver),
      link_(link),
      id_(id),
      grants_(hub, id) {
  ++hub_.links;
}

Stream::~Stream() {
  drop_messages();
  drop_paths();
  --hub_.links;
}

Path& Stream::add_path(size_t rail) {
  const auto index = static_cast<uint32_t>(paths_.size());
  paths_.push_back({hub_.rails()[rail]->make_path(uint64_t{id_} << 32 | index, index == 0), rail});
  hub_.add_path(rail, packets_on(index));
  grants_.add_path(rail);
  return *paths_.back().path;
}

void Stream::drop_paths() {
  for (; !paths_.empty(); paths_.pop_back()) {
    hub_.remove_path(paths_.back().rail, packets_on(paths_.size() - 1));
  }
  for (const uint32_t id : std::exchange(abandoned_, {})) hub_.landings().close(id);
}

void Stream::drop_messages() {
  started_ = false;
  outbox_.clear();
  unwritten_.clear();
  unused_grants_.clear();
  early_.clear();
  for (const uint32_t id : grants_.clear()) abandon_landing(id);
  for (const Incoming& message : inbox_) {
    if (message.landing) abandon_landing(*message.landing);
  }
  inbox_.clear();
}

void Stream::abandon_landing(uint32_t id) {
  Landings& landings = hub_.landings();
  if (landings[id].state == Landing::State::kLanded) {
    landings.close(id);
  } else if (hub_.traits().stops_with_path) {
    abandoned_.push_back(id);
  } else {
    landings.quarantine(id);
  }
}

bool Stream::holds_tensors() const {
  const auto sends = [](const OnRail& each) { return each.has_tensors && !each.path->idle(); };
  const auto expects = [this](uint32_t id) { return hub_.landings()[id].buffer.is_borrowed(); };
  return std::any_of(paths_.begin(), paths_.end(), sends) ||
         std::any_of(abandoned_.begin(), abandoned_.end(), expects);
}

void Stream::start(LinkKey peer, bool probes) {
  peer_ = peer;
  started_ = true;
  probes_ = probes;
  probes_owed_ = probes ? paths_.size() : 0;
}

bool Stream::idle() const {
  return std::all_of(paths_.begin(), paths_.end(),
                     [](const OnRail& each) { return each.path->idle(); });
}

void Stream::queue(const Label& label, Buffer payload) {
  constexpr size_t kLargestSmall = kPacketBytes - sizeof(PacketHeader) - sizeof(Record);
  const auto size = static_cast<uint32_t>(payload.size());
  if (size <= kLargestSmall)
    return outbox_.push_back({{kMessage, size, label}, std::move(payload)});
  const Kind kind = unwritten_.size() < unused_grants_.size() ? kAnnouncement : kRequest;
  outbox_.push_back({{kind, size, label}, {}});
  unwritten_.push_back(std::move(payload));
}

Stream::Turn Stream::transmit() {
  if (!proven()) return Turn::kDone;
  const uint64_t before = posted_;
  const bool granted = grants_.update();
  const bool sent = send_packets();  // Packets go first, or they would wait for the copies.
  if (write_granted() && granted && sent) return Turn::kDone;
  return posted_ == before ? Turn::kStarved : Turn::kStarvedAfterProgress;
}

// This function and the next return false if they ran out of memory.
bool Stream::write_granted() {
  for (; !unwritten_.empty() && !unused_grants_.empty(); unused_grants_.pop_front()) {
    const Grant& grant = unused_grants_.front();
    const Buffer& payload = unwritten_.front();
    if (grant.size < payload.size()) continue;
    // A copy takes long, so what is ready leaves first.
    if (payload.slab() == nullptr && !hub_.traits().takes_any_memory) hub_.flush();
    Buffer data = hub_.make_sendable(payload);
    if (data.empty()) return false;
    OnRail& on = paths_[grant.path];
    on.has_tensors = data.is_borrowed() || (on.has_tensors && !on.path->idle());
    post(grant.path, std::move(data), grant.target);
    unwritten_.pop_front();
  }
  return true;
}

bool Stream::send_packets() {
  for (;;) {
    const bool has_news = probes_owed_ != 0 || !outbox_.empty() || !grants_.unsent.empty();
    const bool uses_credit = has_news && next_to_send_ - acknowledged_ < kCredit;
    if (!uses_credit && next_to_read_ - last_acknowledgement_ < kCredit / 2) return true;
    const Buffer packet = hub_.take_packet();
    if (packet.empty()) return false;
    const PacketHeader header{peer_.id, next_to_send_, next_to_read_, uses_credit, peer_.secret};
    std::memcpy(packet.data(), &header, sizeof header);
    last_acknowledgement_ = next_to_read_;
    next_to_send_ += uses_credit;
    const size_t size = uses_credit ? fill(packet) : sizeof header;
    post(probes_owed_ != 0 ? --probes_owed_ : 0, packet.slice(0, size), std::nullopt);
  }
}

// Returns the packet's size.
size_t Stream::fill(const Buffer& packet) {
  size_t used = sizeof(PacketHeader);
  const auto append = [&](const Record& record, const Buffer& bytes) {
    if (used + sizeof record + bytes.size() > packet.size()) return false;
    std::memcpy(packet.data() + used, &record, sizeof record);
    used += sizeof record;
    if (!bytes.empty()) std::memcpy(packet.data() + used, bytes.data(), bytes.size());
    used += bytes.size();
    return true;
  };
  for (; !grants_.unsent.empty(); grants_.unsent.pop_front()) {
    if (!append({kGrant, 0, to_label(grants_.unsent.front())}, {})) break;
  }
  while (!outbox_.empty() && append(outbox_.front().record, outbox_.front().bytes)) {
    outbox_.pop_front();
  }
  return used;
}

void Stream::post(size_t path, Buffer data, const std::optional<Target>& target) {
  const Region* region = hub_.region(data, paths_[path].rail);
  paths_[path].path->post({std::move(data), region, target});
  ++posted_;
}

void Stream::on_packet(const PacketHeader& header, const Buffer& records) {
  ++arrived_;
  // The numbers wrap around, and an old acknowledgement may arrive after a newer one.
  if (header.acknowledged - acknowledged_ <= next_to_send_ - acknowledged_) {
    acknowledged_ = header.acknowledged;
  }
  if (header.uses_credit == 0) return;
  if (header.sequence - next_to_read_ >= kCredit) throw Garbled();
  if (header.sequence != next_to_read_) {
    early_.emplace(header.sequence, pool_.copy(records.data(), records.size()));
    return;
  }
  read_records(records);
  while (auto next = early_.extract(++next_to_read_)) read_records(next.mapped());
  if (started_ && next_to_read_ >= paths_.size()) has_all_probes_ = true;
}

void Stream::read_records(const Buffer& records) {
  for (size_t position = 0; position < records.size();) {
    Record record;
    if (records.size() - position < sizeof record) throw Garbled();
    std::memcpy(&record, records.data() + position, sizeof record);
    position += sizeof record;
    if (record.kind == kMessage && record.size <= records.size() - position) {
      inbox_.push_back(
          {record.body, record.size, pool_.copy(records.data() + position, record.size)});
      position += record.size;
    } else if (record.kind == kAnnouncement || record.kind == kRequest) {
      on_announced(record);
    } else if (record.kind == kGrant) {
      const auto grant = load<Grant>(record.body.data());
      if (grant.path >= paths_.size()) throw Garbled();
      unused_grants_.push_back(grant);
    } else {
      throw Garbled();
    }
  }
}

void Stream::on_announced(const Record& record) {
  if (record.size == 0 || record.size > kMaxPayload) throw Garbled();
  Buffer wanted;
  if (hub_.traits().stops_with_path) {
    wanted = receiver_.destination_in_advance(link_, record.body, record.size);
    if (!hub_.can_land_in(wanted)) wanted = Buffer();
  }
  inbox_.push_back({record.body, record.size, std::move(wanted), /*is_large=*/true});
  grants_.on_announced(inbox_.back(), record.kind == kRequest);
}

void Stream::on_landed(const Landing& landing) {
  ++arrived_;
  grants_.on_landed(landing);
}

bool Stream::deliver_next() {
  if (inbox_.empty()) return false;
  Landings& landings = hub_.landings();
  const std::optional<uint32_t> landing = inbox_.front().landing;
  const bool has_landed = landing && landings[*landing].state == Landing::State::kLanded;
  if (inbox_.front().is_large && !has_landed) return false;
  Incoming message = std::move(inbox_.front());
  inbox_.pop_front();
  if (has_landed) {
    Buffer landed = landings.close(*landing).slice(0, message.size);
    Buffer wanted;
    if (!landed.is_borrowed()) wanted = receiver_.destination(link_, message.label, message.size);
    if (!started_) return false;
    message.payload = hub_.hand_over(std::move(landed), std::move(wanted));
  }
  receiver_.on_message(link_, message.label, std::move(message.payload));
  return true;
}

}  // namespace bps::rdma

#include "transports/rdma/hub.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "transports/log.h"
#include "transports/pool.h"

namespace bps::rdma {
namespace {

constexpr size_t kPayloadUnit = size_t{32} << 10;
constexpr size_t kFirstReceives = 2;  // For each rail, so that no rail is ever without.
// The most bytes that all peers together may have been granted. It is more than one thread can take
// in a millisecond.
constexpr size_t kMaxBytesExpected = size_t{16} << 20;

Arena::Shape for_packets(size_t limit, size_t least = 0) {
  return {kPacketBytes, std::max<size_t>(least, 16), false, limit};
}
Arena::Shape for_payloads(size_t limit, bool lends) {
  return {kPayloadUnit, kMaxPayload / kPayloadUnit, lends, limit};
}

}  // namespace

Hub::Hub(Rails rails, size_t memory_bytes)
    : rails_(std::move(rails)),
      receives_(make_arena(for_packets(memory_bytes / 8, kFirstReceives * rails_.size()), false)),
      packets_(make_arena(for_packets(memory_bytes / 16), false)),
      inbound_(make_arena(for_payloads(memory_bytes / 16 * 7, true), true)),
      staging_(make_arena(for_payloads(memory_bytes / 16 * 3, false), false)),
      pool_allowance_(memory_bytes / 16 * 3),
      loads_(rails_.size(), {0, 0, kFirstReceives, 0, 0}) {
  for (size_t rail = 0; rail < rails_.size(); ++rail) top_up(rail);
}

// The devices must stop before their memory is freed.
Hub::~Hub() {
  rails_.clear();
  registry_ = Registry();
}

Arena Hub::make_arena(const Arena::Shape& shape, bool peers_write) {
  return {shape,
          [this, peers_write](const Slab& slab) { registry_.add(rails_, slab, peers_write); },
          [this](const std::exception& error) { on_refused(error); }};
}

void Hub::on_refused(const std::exception& error) {
  if (std::exchange(warned_, true)) return;
  log(Level::kWarning,
      "The RDMA van goes on with a smaller pool, which may be slower, since " + explain(error));
}

std::vector<Port> Hub::ports() const {
  std::vector<Port> ports;
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    const RailInfo& info = rails_[rail]->info;
    ports.push_back({info.name, info.kind, info.network, is_far(rail), loads_[rail].paths});
  }
  return ports;
}

void Hub::locate_thread() {
  unsigned node = 0;
  if (syscall(SYS_getcpu, nullptr, &node, nullptr) == 0) numa_node_ = static_cast<int>(node);
}

bool Hub::is_far(size_t rail) const {
  const int node = rails_[rail]->info.numa_node;
  return node >= 0 && node != numa_node_;
}

void Hub::add_path(size_t rail, size_t packets) {
  ++loads_[rail].paths;
  loads_[rail].receives_needed += packets;
  top_up(rail);
}

void Hub::remove_path(size_t rail, size_t packets) {
  --loads_[rail].paths;
  loads_[rail].receives_needed -= packets;
}

// With more links than the queue or the memory can serve in full, the device's own retries cover
// the rare moment when all of them use their credit at once.
void Hub::top_up(size_t rail) {
  Load& load = loads_[rail];
  for (; load.receives < std::min(load.receives_needed, rails_[rail]->info.max_receives);
       ++load.receives) {
    Buffer buffer = receives_.take(kPacketBytes);
    if (buffer.empty()) return;
    const Region& registered = *region(buffer, rail);
    rails_[rail]->add_receive(std::move(buffer), registered);
  }
}

void Hub::flush() {
  for (const auto& rail : rails_) rail->flush();
}

bool Hub::register_pool_slab(const Slab& slab) {
  if (slab.size > pool_allowance_) return false;
  try {
    registry_.add(rails_, slab, false);
  } catch (const std::system_error& error) {
    pool_allowance_ = 0;
    on_refused(error);
    return false;
  }
  pool_allowance_ -= slab.size;
  return true;
}

// A tensor is copied rather than registered: its pages may be freed and reused at any time, and
// registering it for each use costs more than the copy. Nor is it lent to a provider that needs no
// registration, which would keep it for as long as a frozen peer does not read.
Buffer Hub::make_sendable(const Buffer& payload, Pool& pool) {
  Buffer sendable = payload;
  if (rails_[0]->info.sends_unregistered) {
    if (payload.slab() == nullptr) {
      sendable = pool.copy(payload.data(), payload.size());
      ++copies_;
    }
  } else if (region(payload, 0) == nullptr &&
             (payload.slab() == nullptr || !register_pool_slab(*payload.slab()))) {
    sendable = staging_.take(payload.size());
    if (sendable.empty()) return {};
    std::memcpy(sendable.data(), payload.data(), payload.size());
    ++copies_;
  }
  ++chunks_sent_;
  return sendable;
}

std::optional<Target> Hub::open_landing(uint32_t link, size_t rail, size_t size) {
  if (bytes_expected_ >= std::min(kMaxBytesExpected, inbound_.limit() / 2)) return std::nullopt;
  Buffer buffer = inbound_.take(size);
  if (buffer.empty() && landings_.empty() && !quarantined_.empty()) {
    throw std::runtime_error(
        "its registered memory is all set aside for writes that lost peers never finished. Raise "
        "BYTEPS_RDMA_MEMORY_MB");
  }
  if (buffer.empty()) return std::nullopt;
  do {
    ++next_write_id_;
  } while (landings_.count(next_write_id_) + quarantined_.count(next_write_id_) != 0);
  const Region& registered = *region(buffer, rail);
  const Target target{reinterpret_cast<uintptr_t>(buffer.data()) - registered.origin,
                      registered.key, next_write_id_};
  landings_.emplace(next_write_id_, Landing{link, rail, std::move(buffer)});
  bytes_expected_ += size;
  loads_[rail].bytes_expected += size;
  loads_[rail].bytes_granted += size;
  ++loads_[rail].receives_needed;  // On verbs, a write that reports its landing uses up a receive.
  top_up(rail);
  return target;
}

std::optional<Hub::Landing> Hub::close_landing(uint32_t write_id) {
  auto entry = landings_.extract(write_id);
  if (entry.empty()) {
    quarantined_.erase(write_id);
    return std::nullopt;
  }
  Landing& landing = entry.mapped();
  bytes_expected_ -= landing.buffer.size();
  loads_[landing.rail].bytes_expected -= landing.buffer.size();
  --loads_[landing.rail].receives_needed;
  return std::move(landing);
}

void Hub::quarantine(uint32_t write_id) {
  if (auto landing = close_landing(write_id))
    quarantined_.emplace(write_id, std::move(landing->buffer));
}

void Hub::on_paths_gone(uint32_t write_id) {
  if (rails_[0]->info.ends_writes) quarantined_.erase(write_id);
}

Buffer Hub::hand_over(Buffer landed, Buffer wanted, Pool& pool) {
  ++chunks_received_;
  if (wanted.empty() && inbound_.can_spare(landed)) return landed;
  if (wanted.empty()) wanted = pool.take(landed.size());
  std::memcpy(wanted.data(), landed.data(), landed.size());
  ++copies_;
  return wanted;
}

std::string Hub::statistics() const {
  uint64_t posts = 0, post_calls = 0, completions = 0;
  for (const auto& rail : rails_) {
    posts += rail->posts;
    post_calls += rail->post_calls;
    completions += rail->completions;
  }
  using std::to_string;
  return "sent " + to_string(chunks_sent_) + " chunks and received " + to_string(chunks_received_) +
         ", with " + to_string(posts) + " posts in " + to_string(post_calls) + " calls, " +
         to_string(completions) + " completions, " + to_string(copies_) + " copies and " +
         to_string(registry_.bytes() >> 10) + " KiB of registered memory";
}

}  // namespace bps::rdma

#include "transports/rdma/hub.h"

#include <algorithm>
#include <cstring>
#include <system_error>

#include "transports/log.h"
#include "transports/pool.h"

namespace bps::rdma {
namespace {

constexpr size_t kFirstReceives = 2;  // For each rail, so that no rail is ever without.
// Each kind of memory starts with what the rails carry in this time, which is about one window.
constexpr double kSecondsAhead = 1e-3;

Arena::Shape for_packets(size_t limit, size_t least = 0) {
  return {kPacketBytes, std::max<size_t>(least, 16), false, limit};
}

}  // namespace

Hub::Hub(Rails rails, Pool& pool, size_t memory_bytes)
    : rails_(std::move(rails)),
      pool_(pool),
      polled_(rails_[0]->wake_descriptors().empty()),
      receives_(for_packets(memory_bytes / 8, kFirstReceives * rails_.size()), *this),
      packets_(for_packets(memory_bytes / 16), *this),
      landings_(memory_bytes / 16 * 7, *this),
      staging_(Arena::Shape::for_payloads(memory_bytes / 16 * 3, /*lends=*/false), *this),
      memory_bytes_(memory_bytes),
      pool_allowance_(memory_bytes / 16 * 3),
      loads_(rails_.size()) {
  for (size_t rail = 0; rail < rails_.size(); ++rail) top_up(rail);
}

// The devices must stop before their memory is freed.
Hub::~Hub() {
  rails_.clear();
  registry_ = Registry();
}

void Hub::add(const Slab& slab, bool peers_write) { registry_.add(rails_, slab, peers_write); }

void Hub::on_refused(const std::exception& error) {
  if (std::exchange(warned_, true)) return;
  log(Level::kWarning,
      "The RDMA van goes on with a smaller pool, which may be slower, since " + explain(error));
}

// Under a low limit on locked memory nothing is registered ahead, or the first van would leave
// nothing for the others.
void Hub::prepare(size_t lockable) {
  if (traits().takes_any_memory || lockable < memory_bytes_) return;
  tensor_allowance_ = lockable - memory_bytes_;
  double gbit_per_second = 0;
  for (const auto& rail : rails_) gbit_per_second += rail->info.gbit_per_second;
  const auto bytes = static_cast<size_t>(gbit_per_second / 8 * 1e9 * kSecondsAhead);
  landings_.grow_to(2 * bytes);  // Receivers keep about as much as is on its way.
  staging_.grow_to(bytes);
  // The pool's first slab is in use already, and must still fit.
  for (size_t added = 0, wanted = std::min(bytes, pool_allowance_ / 2); added < wanted;) {
    const Slab& slab = pool_.add_slab();
    if (!register_foreign(slab)) return;
    added += slab.size;
  }
}

std::vector<Port> Hub::ports() const {
  std::vector<Port> ports;
  for (const auto& rail : rails_) {
    ports.push_back({rail->info.name, rail->info.kind, rail->info.network});
  }
  return ports;
}

void Hub::add_path(size_t rail, size_t packets) {
  if (!std::exchange(loads_[rail].has_had_path, true)) rails_in_use_.push_back(rails_[rail].get());
  loads_[rail].packets += packets;
  top_up(rail);
}

void Hub::remove_path(size_t rail, size_t packets) { loads_[rail].packets -= packets; }

// On verbs, a write that reports its landing uses up a receive too. With more links than the queue
// or the rail's part of the memory can serve in full, the device's own retries cover the rare
// moment when all of them use their credit at once.
void Hub::top_up(size_t rail) {
  Load& load = loads_[rail];
  const size_t needed = kFirstReceives + load.packets + landings_.expected();
  const size_t part = receives_.limit() / kPacketBytes / rails_.size();
  for (; load.receives < std::min({needed, part, rails_[rail]->max_receives}); ++load.receives) {
    Buffer buffer = receives_.take(kPacketBytes);
    if (buffer.empty()) return;
    const Region& registered = *region(buffer, rail);
    rails_[rail]->add_receive(std::move(buffer), registered);
  }
}

void Hub::flush() {
  size_t stranded_packets = 0, stranded_writes = 0;
  for (Rail* rail : rails_in_use_) {
    rail->flush();
    stranded_packets += rail->counts.stranded_packets;
    stranded_writes += rail->counts.stranded_writes;
  }
  packets_.set_stranded(stranded_packets * kPacketBytes);
  staging_.set_stranded(stranded_writes * kMaxPayload);
}

bool Hub::poll(Rail::Events& events) {
  bool any = false;
  for (Rail* rail : rails_in_use_) any |= rail->poll(events);
  return any;
}

// Registers a slab of the pool or of tensors.
bool Hub::register_foreign(const Slab& slab) {
  size_t& allowance = slab.holds_tensors ? tensor_allowance_ : pool_allowance_;
  if (slab.size > allowance || refused_.count(&slab) != 0) return false;
  try {
    add(slab, /*peers_write=*/slab.holds_tensors && traits().stops_with_path);
  } catch (const std::system_error& error) {
    refused_.insert(&slab);
    on_refused(error);
    return false;
  }
  allowance -= slab.size;
  return true;
}

// A tensor outside a slab is never registered with a card. Its pages may be freed and reused at any
// time, and registering it for each use costs more than a copy.
bool Hub::is_registered(const Buffer& buffer) {
  return buffer.slab() != nullptr &&
         (region(buffer, 0) != nullptr || register_foreign(*buffer.slab()));
}

Buffer Hub::make_sendable(const Buffer& payload) {
  Buffer sendable = payload;
  if (!traits().takes_any_memory && !is_registered(payload)) {
    sendable = staging_.take(payload.size());
    if (sendable.empty()) return {};
    std::memcpy(sendable.data(), payload.data(), payload.size());
    ++copies_;
  }
  ++chunks_sent_;
  return sendable;
}

// The copy goes into the pool, since it may be kept until all of its receivers acknowledge it.
Buffer Hub::share(Buffer payload) {
  if (traits().takes_any_memory || !payload.is_borrowed() || is_registered(payload)) return payload;
  ++copies_;
  return pool_.copy(payload.data(), payload.size());
}

// The receiver will want its memory back if the link ends, so a late write must be impossible.
bool Hub::can_land_in(const Buffer& wanted) {
  return !wanted.empty() && wanted.is_borrowed() && traits().stops_with_path &&
         (traits().takes_any_memory || is_registered(wanted));
}

Target Hub::open_landing(Landing landing, size_t rail) {
  const Buffer& buffer = landing.buffer;
  if (buffer.is_borrowed() && traits().takes_any_memory) {
    landing.own_region = rails_[rail]->register_memory({buffer.data(), buffer.size()}, true);
  }
  const Region& registered = landing.own_region ? *landing.own_region : *region(buffer, rail);
  Target target{reinterpret_cast<uintptr_t>(buffer.data()) - registered.origin, registered.key, 0};
  target.write_id = landings_.open(std::move(landing));
  top_up(rail);
  return target;
}

Buffer Hub::hand_over(Buffer landed, Buffer wanted) {
  ++chunks_received_;
  if (landed.is_borrowed() || (wanted.empty() && landings_.can_spare(landed))) return landed;
  if (wanted.empty()) wanted = pool_.take(landed.size());
  std::memcpy(wanted.data(), landed.data(), landed.size());
  ++copies_;
  return wanted;
}

std::string Hub::statistics() const {
  uint64_t posts = 0, post_calls = 0, completions = 0;
  for (const auto& rail : rails_) {
    posts += rail->counts.posts;
    post_calls += rail->counts.post_calls;
    completions += rail->counts.completions;
  }
  using std::to_string;
  return "sent " + to_string(chunks_sent_) + " chunks and received " + to_string(chunks_received_) +
         ", with " + to_string(posts) + " posts in " + to_string(post_calls) + " calls, " +
         to_string(completions) + " completions, " + to_string(copies_) + " copies and " +
         to_string(registry_.bytes() >> 10) + " KiB of registered memory";
}

}  // namespace bps::rdma

#include "ps_core/data/itinerary.h"

#include <algorithm>
#include <cmath>

#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/threshold.h"

namespace bps {
namespace {

constexpr size_t kNowhere = Leg::kNowhere;

// A compressed partition counts as at least this much, since its host holds the dense one at first.
constexpr double kLeastShrinkage = 1.0 / 32;

}  // namespace

Itinerary::Itinerary(const Topology& topology, const Endpoint& where, const Operation& operation,
                     const Plan& plan)
    : topology_(&topology),
      where_(where),
      header_{Message::kPart, operation.signature.op, operation.signature.dtype()},
      whole_job_(operation.group->key() == Group::kWholeJob),
      present_(plan.absent.empty()
                   ? operation.group
                   : std::make_shared<Group>(operation.group->without(topology, plan.absent))) {
  header_.epoch = plan.epoch;
  const size_t total = std::max(operation.bytes, operation.output_bytes);
  if (operation.threshold() != 0) alignment_ = kThresholdBlock * size_of(header_.dtype);
  if (operation.recipe.service != Service::kNone) {
    add_parcels(operation, plan);
  } else {
    for (const Stretch& stretch : stretches_of(operation)) add(stretch, total, plan);
  }
  std::make_heap(queue_.begin(), queue_.end(), [this](size_t a, size_t b) { return later(a, b); });
}

std::vector<Itinerary::Stretch> Itinerary::stretches_of(const Operation& operation) {
  const Signature& signature = operation.signature;
  const int32_t self = operation.rank;
  if (signature.kind == Kind::kAllReduce) return {{kAll, kAll, operation.bytes, 0, 0}};
  if (signature.kind == Kind::kBroadcast) {
    return {{signature.root, kAll, operation.bytes, signature.root == self ? 0 : kNowhere, 0}};
  }
  const std::vector<int32_t>& ranks = operation.group->ranks();
  const auto bytes_of = [row = signature.row_bytes()](int64_t rows) {
    return static_cast<size_t>(rows) * row;
  };
  std::vector<Stretch> stretches;
  size_t input = 0;
  size_t output = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const bool own = ranks[i] == self;
    size_t given = 0;
    const size_t got = is_ragged(signature.kind) ? bytes_of(operation.received[i]) : 0;
    if (signature.kind == Kind::kReduceScatter) {
      given = bytes_of(signature.rows_for(i, ranks.size()));
      stretches.push_back({kAll, ranks[i], given, input, own ? 0 : kNowhere});
    } else if (signature.kind == Kind::kAllGather) {
      stretches.push_back({ranks[i], kAll, got, own ? 0 : kNowhere, output});
    } else {
      given = bytes_of(operation.splits[i]);
      stretches.push_back({self, ranks[i], given, input, own ? output : kNowhere});
      if (!own) stretches.push_back({ranks[i], self, got, kNowhere, output});
    }
    input += given;
    output += got;
  }
  return stretches;
}

void Itinerary::add(const Stretch& stretch, size_t total, const Plan& plan) {
  if (stretch.bytes == 0 || (stretch.to != kAll && !present_->has(stretch.to))) return;
  const bool is_pair = stretch.from != kAll && stretch.to != kAll;
  const bool lopsided = !is_pair && stretch.bytes * present_->size() > 2 * total;
  const int32_t end = stretch.from != kAll ? stretch.from : stretch.to;
  const uint64_t ends =
      uint64_t{static_cast<uint32_t>(stretch.from)} << 32 | static_cast<uint32_t>(stretch.to);
  const uint64_t id = end == kAll ? plan.id : mixed(plan.id, ends);
  add({stretch, lay_out(stretch, lopsided, id, plan), route_of(stretch), id,
       lopsided ? kAll : end});
}

// Partitions have slots, so they stay where they are: whoever has joined, whichever spare is slow,
// and whether or not a lost one has been replaced.
void Itinerary::add_parcels(const Operation& operation, const Plan& plan) {
  if (operation.extent == 0) return;
  const Recipe& recipe = operation.recipe;
  const Stretch stretch{kAll, kAll, operation.extent, 0, 0};
  Route route = is_access(recipe.service) ? Route() : route_of(stretch);
  route.form = Form::kParcel;
  if (recipe.service == Service::kMergeRows) {
    return add({stretch, lay_out(stretch, false, plan.id, plan), route, plan.id, kAll});
  }
  has_fixed_stripes_ = true;
  header_.epoch = 0;
  if (recipe.service == Service::kCompress) {
    const size_t bytes = operation.partition_bytes;
    const size_t sent = make_quantizer(recipe.coding, bytes / size_of(recipe.dtype))->most_bytes();
    shrinkage_ = std::max(static_cast<double>(sent) / static_cast<double>(bytes), kLeastShrinkage);
  }
  const std::vector<double> shares = shares_of_sum(*topology_, operation.group->hosts(), {});
  add({stretch,
       Layout::of_partitions(stretch.bytes, shares, recipe.slot.tensor, operation.partition_bytes),
       route, plan.id, kAll});
}

// Between two ranks, a chunk loads only one direction of each one's link.
size_t Itinerary::cost_of(size_t bytes, const Stretch& stretch) const {
  const double share = stretch.from == kAll || stretch.to == kAll ? shrinkage_ : 0.5;
  return static_cast<size_t>(std::ceil(static_cast<double>(bytes) * share));
}

void Itinerary::add(Strand strand) {
  round_cost_ += cost_of(strand.layout.round_bytes(), strand.stretch);
  if (!seek(strand)) return;
  queue_.push_back(strands_.size());
  strands_.push_back(std::move(strand));
}

// A strand from or to one rank is served on that rank's host, which takes one hop. If it is a large
// part of the whole, the other hosts share that work, so that it crosses the rank's link only once.
Layout Itinerary::lay_out(const Stretch& stretch, bool lopsided, uint64_t id,
                          const Plan& plan) const {
  const std::vector<uint32_t>& hosts = present_->hosts();
  if (stretch.from == kAll && stretch.to == kAll) {
    return {stretch.bytes, shares_of_sum(*topology_, hosts, plan.speeds), id, plan.chunk_bytes,
            alignment_};
  }
  const uint32_t end = host_of(stretch.from != kAll ? stretch.from : stretch.to);
  if (!lopsided || hosts.size() <= 2) return {stretch.bytes, end, id, plan.chunk_bytes};
  std::vector<double> shares(topology_->hosts());
  for (const uint32_t host : hosts) {
    if (host != end) shares[host] = 1.0 / static_cast<double>(hosts.size() - 1);
  }
  return {stretch.bytes, shares, id, plan.chunk_bytes};
}

Route Itinerary::route_of(const Stretch& stretch) const {
  Route route;
  if (stretch.from == kAll || stretch.to == kAll) {
    route.hosts = static_cast<uint32_t>(present_->hosts().size());
    route.ranks_here = present_->ranks_on(where_.site);
    route.shared_hosts = present_->most_on_a_host() > 1;
    route.whole_job = whole_job_;
  } else if (host_of(stretch.from) != host_of(stretch.to)) {
    route.hosts = 2;
  } else if (stretch.from != stretch.to) {
    route.ranks_here = 2;
  }
  const bool has_it = header_.op == Op::kCopy && stretch.input != kNowhere;
  route.wants_result = stretch.output != kNowhere && !has_it;
  return route;
}

// Stripes of ranks that take part, so that few chunks go through the lanes of others.
uint32_t Itinerary::stripe_for(const Strand& strand, uint64_t turn) const {
  if (strand.hub != kAll) return topology_->stripe_of(static_cast<uint32_t>(strand.hub), turn);
  const size_t size = present_->size();
  if (has_fixed_stripes_ || size == topology_->ranks())
    return static_cast<uint32_t>(turn % topology_->stripes());
  return topology_->stripe_of(static_cast<uint32_t>(present_->ranks()[turn % size]), turn / size);
}

bool Itinerary::seek(Strand& strand) const {
  const Site& site = topology_->sites()[where_.site];
  for (; strand.index < strand.layout.chunks(); ++strand.index) {
    const Chunk chunk = strand.layout.chunk(strand.index);
    const uint32_t stripe = stripe_for(strand, chunk.turn);
    if (chunk.size == 0 || site.lane(stripe) != where_.lane) continue;
    const Stretch& stretch = strand.stretch;
    const auto within = [&](size_t start) {
      return start == kNowhere ? kNowhere : start + chunk.offset;
    };
    strand.next = {header_,
                   chunk.size,
                   within(stretch.input),
                   within(stretch.output),
                   cost_of(chunk.size, stretch),
                   chunk.site,
                   site.owner(stripe)};
    strand.next.header.id = strand.id;
    strand.next.header.chunk = static_cast<uint32_t>(strand.index);
    strand.next.header.stripe = static_cast<uint16_t>(stripe);
    strand.route.meeting_point = topology_->sites()[chunk.site].owner(stripe);
    strand.route.write(strand.next.header);
    return true;
  }
  return false;
}

// Pairs go by their distance, so that at any moment each rank sends to another one.
bool Itinerary::later(size_t a, size_t b) const {
  const auto place = [this](const Strand& strand) {
    const Stretch& stretch = strand.stretch;
    const auto ranks = static_cast<int32_t>(topology_->ranks());
    return std::tuple(
        static_cast<double>(strand.index) / static_cast<double>(strand.layout.chunks()),
        (stretch.to - stretch.from + ranks) % ranks, stretch.from, stretch.to);
  };
  return place(strands_[a]) > place(strands_[b]);
}

void Itinerary::pop() {
  const auto order = [this](size_t a, size_t b) { return later(a, b); };
  std::pop_heap(queue_.begin(), queue_.end(), order);
  Strand& strand = strands_[queue_.back()];
  ++strand.index;
  if (seek(strand)) {
    std::push_heap(queue_.begin(), queue_.end(), order);
  } else {
    queue_.pop_back();
  }
}

}  // namespace bps

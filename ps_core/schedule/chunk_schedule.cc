#include "ps_core/schedule/chunk_schedule.h"

#include <algorithm>
#include <cmath>

#include "ps_core/coding/quantizer.h"
#include "ps_core/coding/threshold.h"

namespace bps {
namespace {

constexpr size_t kNoOffset = ScheduledChunk::kNoOffset;

// A compressed partition costs at least this fraction of its size, because its host holds the
// uncompressed partition at first.
constexpr double kMinCostPerByte = 1.0 / 32;

}  // namespace

ChunkSchedule::ChunkSchedule(const Topology& topology, const Endpoint& where,
                             const Operation& operation, const Plan& plan)
    : topology_(&topology),
      where_(where),
      header_{Message::kRankPiece, operation.signature.op, operation.signature.dtype()},
      whole_job_(operation.group->key() == Group::kWholeJob),
      present_(plan.absent.empty()
                   ? operation.group
                   : std::make_shared<Group>(operation.group->without(topology, plan.absent))) {
  header_.server_version = plan.server_version;
  const size_t total_bytes = std::max(operation.bytes, operation.output_bytes);
  if (operation.threshold() != 0) alignment_ = kThresholdBlock * size_of(header_.dtype);
  if (operation.spec.service != Service::kNone) {
    add_encoded_flow(operation, plan);
  } else {
    for (const Range& range : ranges_of(operation)) add_plain_flow(range, total_bytes, plan);
  }
  std::make_heap(queue_.begin(), queue_.end(),
                 [this](size_t a, size_t b) { return is_later(a, b); });
}

std::vector<ChunkSchedule::Range> ChunkSchedule::ranges_of(const Operation& operation) {
  const Signature& signature = operation.signature;
  const int32_t self = operation.rank;
  if (signature.kind == Kind::kAllReduce) return {{kAll, kAll, operation.bytes, 0, 0}};
  if (signature.kind == Kind::kBroadcast) {
    return {{signature.root, kAll, operation.bytes, signature.root == self ? 0 : kNoOffset, 0}};
  }
  const std::vector<int32_t>& ranks = operation.group->ranks();
  const auto bytes_of = [row = signature.row_bytes()](int64_t rows) {
    return static_cast<size_t>(rows) * row;
  };
  std::vector<Range> ranges;
  size_t input = 0;
  size_t output = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const bool is_self = ranks[i] == self;
    size_t sent = 0;
    const size_t received = is_ragged(signature.kind) ? bytes_of(operation.received[i]) : 0;
    if (signature.kind == Kind::kReduceScatter) {
      sent = bytes_of(signature.rows_for(i, ranks.size()));
      ranges.push_back({kAll, ranks[i], sent, input, is_self ? 0 : kNoOffset});
    } else if (signature.kind == Kind::kAllGather) {
      ranges.push_back({ranks[i], kAll, received, is_self ? 0 : kNoOffset, output});
    } else {
      sent = bytes_of(operation.splits[i]);
      ranges.push_back({self, ranks[i], sent, input, is_self ? output : kNoOffset});
      if (!is_self) ranges.push_back({ranks[i], self, received, kNoOffset, output});
    }
    input += sent;
    output += received;
  }
  return ranges;
}

void ChunkSchedule::add_plain_flow(const Range& range, size_t total_bytes, const Plan& plan) {
  if (range.bytes == 0 || (range.to != kAll && !present_->has(range.to))) return;
  // A flow is oversized if it has more than twice the mean of the ranks' bytes.
  const bool is_oversized = !range.is_pair() && range.bytes * present_->size() > 2 * total_bytes;
  const int32_t end = range.single_end();
  const uint64_t ends =
      uint64_t{static_cast<uint32_t>(range.from)} << 32 | static_cast<uint32_t>(range.to);
  const uint64_t id = end == kAll ? plan.id : mixed(plan.id, ends);
  add_flow({range, lay_out(range, is_oversized, id, plan), route_of(range), id,
            is_oversized ? kAll : end});
}

void ChunkSchedule::add_encoded_flow(const Operation& operation, const Plan& plan) {
  if (operation.extent == 0) return;
  const ChunkSpec& spec = operation.spec;
  const Range range{kAll, kAll, operation.extent, 0, 0};
  Route route = is_access(spec.service) ? Route() : route_of(range);
  route.is_encoded = true;
  if (spec.service == Service::kMergeRows) {
    return add_flow({range, lay_out(range, false, plan.id, plan), route, plan.id, kAll});
  }
  // A partition has slots that keep its state, so its site and its stripe must never change. They
  // depend neither on who has called join(), nor on slow spares.
  has_fixed_stripes_ = true;
  if (spec.service == Service::kCompress) {
    const size_t bytes = operation.partition_bytes;
    const size_t sent = make_quantizer(spec.coding, bytes / size_of(spec.dtype))->max_bytes();
    cost_per_byte_ =
        std::max(static_cast<double>(sent) / static_cast<double>(bytes), kMinCostPerByte);
  }
  // The job outlives a spare server, and so must the state.
  const std::vector<uint8_t> speeds(spec.has_state_at_its_site() ? topology_->servers() : 0, 0);
  const std::vector<double> shares = shares_of_sum(*topology_, operation.group->hosts(), speeds);
  add_flow({range,
            Layout::of_partitions(range.bytes, shares, spec.slot.tensor, operation.partition_bytes),
            route, plan.id, kAll});
}

// A chunk between two ranks loads only one direction of each rank's link, so it costs half.
size_t ChunkSchedule::cost_of(size_t bytes, const Range& range) const {
  const double per_byte = range.is_pair() ? 0.5 : cost_per_byte_;
  return static_cast<size_t>(std::ceil(static_cast<double>(bytes) * per_byte));
}

void ChunkSchedule::add_flow(Flow flow) {
  round_cost_ += cost_of(flow.layout.round_bytes(), flow.range);
  if (!seek(flow)) return;
  queue_.push_back(flows_.size());
  flows_.push_back(std::move(flow));
}

// The summing site of a flow from or to one rank is that rank's host, so the flow takes one hop. An
// oversized flow is spread over the other hosts instead, so that it crosses the rank's link once.
Layout ChunkSchedule::lay_out(const Range& range, bool is_oversized, uint64_t id,
                              const Plan& plan) const {
  const std::vector<uint32_t>& hosts = present_->hosts();
  if (range.from == kAll && range.to == kAll) {
    return {range.bytes, shares_of_sum(*topology_, hosts, plan.speeds), id, plan.chunk_bytes,
            alignment_};
  }
  const uint32_t end = host_of(range.single_end());
  if (!is_oversized || hosts.size() <= 2) return {range.bytes, end, id, plan.chunk_bytes};
  std::vector<double> shares(topology_->hosts());
  for (const uint32_t host : hosts) {
    if (host != end) shares[host] = 1.0 / static_cast<double>(hosts.size() - 1);
  }
  return {range.bytes, shares, id, plan.chunk_bytes};
}

Route ChunkSchedule::route_of(const Range& range) const {
  Route route;
  if (!range.is_pair()) {
    route.hosts = static_cast<uint32_t>(present_->hosts().size());
    route.ranks_here = present_->ranks_on(where_.site);
    route.shared_hosts = present_->max_ranks_per_host() > 1;
    route.whole_job = whole_job_;
  } else if (host_of(range.from) != host_of(range.to)) {
    route.hosts = 2;
  } else if (range.from != range.to) {
    route.ranks_here = 2;
  }
  const bool is_source_of_copy = header_.op == Op::kCopy && range.input != kNoOffset;
  route.wants_result = range.output != kNoOffset && !is_source_of_copy;
  return route;
}

// Prefers stripes that the participating ranks own, so that few chunks pass through the I/O threads
// of other ranks.
uint32_t ChunkSchedule::stripe_for(const Flow& flow, uint64_t selector) const {
  if (flow.carrier != kAll) {
    return topology_->stripe_of(static_cast<uint32_t>(flow.carrier), selector);
  }
  const size_t size = present_->size();
  if (has_fixed_stripes_ || size == topology_->ranks()) {
    return static_cast<uint32_t>(selector % topology_->stripes());
  }
  return topology_->stripe_of(static_cast<uint32_t>(present_->ranks()[selector % size]),
                              selector / size);
}

bool ChunkSchedule::seek(Flow& flow) const {
  const Site& site = topology_->sites()[where_.site];
  for (; flow.index < flow.layout.chunks(); ++flow.index) {
    const Chunk chunk = flow.layout.chunk(flow.index);
    const uint32_t stripe = stripe_for(flow, chunk.stripe_selector);
    if (chunk.size == 0 || site.io_thread(stripe) != where_.io_thread) continue;
    const Range& range = flow.range;
    const auto within = [&](size_t start) {
      return start == kNoOffset ? kNoOffset : start + chunk.offset;
    };
    ScheduledChunk& next = flow.next;
    next.size = chunk.size;
    next.input = within(range.input);
    next.output = within(range.output);
    next.cost = cost_of(chunk.size, range);
    next.site = chunk.site;
    next.relay = site.owner(stripe);
    next.header = header_;
    ChunkKey{flow.id, static_cast<uint32_t>(flow.index)}.write(next.header);
    next.header.stripe = static_cast<uint16_t>(stripe);
    flow.route.destination = topology_->sites()[chunk.site].owner(stripe);
    flow.route.write(next.header);
    return true;
  }
  return false;
}

// The flow that has sent the smallest fraction of its chunks goes first. Ties between pairs go by
// the distance from sender to receiver, so that at any moment all ranks send to different ranks.
bool ChunkSchedule::is_later(size_t a, size_t b) const {
  const auto sort_key = [this](const Flow& flow) {
    const Range& range = flow.range;
    const auto ranks = static_cast<int32_t>(topology_->ranks());
    return std::tuple(static_cast<double>(flow.index) / static_cast<double>(flow.layout.chunks()),
                      (range.to - range.from + ranks) % ranks, range.from, range.to);
  };
  return sort_key(flows_[a]) > sort_key(flows_[b]);
}

void ChunkSchedule::pop() {
  const auto order = [this](size_t a, size_t b) { return is_later(a, b); };
  std::pop_heap(queue_.begin(), queue_.end(), order);
  Flow& flow = flows_[queue_.back()];
  ++flow.index;
  if (seek(flow)) {
    std::push_heap(queue_.begin(), queue_.end(), order);
  } else {
    queue_.pop_back();
  }
}

}  // namespace bps

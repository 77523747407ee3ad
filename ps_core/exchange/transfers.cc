#include "ps_core/exchange/transfers.h"

#include <algorithm>
#include <cmath>

#include "ps_core/exchange/encoded_chunks.h"
#include "ps_core/packing/zero_runs.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

// A sparser chunk is still charged this fraction of its size, because the processor limits its
// speed, and not the link.
constexpr double kMinDensity = 1.0 / 8;

}  // namespace

void Transfers::start(const std::shared_ptr<Operation>& operation, const Plan& plan) {
  const Order order(plan);
  const bool is_of_all_ranks =
      operation->group->size() == context_.topology.ranks() || operation->part == Part::kShard;
  const bool loads_all_links = operation->signature.kind == Kind::kAllReduce && is_of_all_ranks &&
                               plan.absent.empty() && operation->spec.service == Service::kNone;
  Transfer started{order, TensorLease(context_.operation_table, operation),
                   ChunkSchedule(context_.topology, context_.where, *operation, plan),
                   loads_all_links, plan.speeds};
  Transfer& transfer = transfers_.emplace(order, std::move(started)).first->second;
  if (!transfer.schedule.empty()) unsent_.emplace(order, &transfer);
  retire_if_done(transfer);
}

// The caller may still be writing the input. The part that it has not supplied yet must be neither
// read, nor overwritten by a result.
bool Transfers::is_next_chunk_supplied(const Transfer& transfer) {
  const Operation& operation = transfer.tensors.operation();
  if (operation.supplied == operation.bytes) return true;
  const ScheduledChunk& chunk = transfer.schedule.front();
  if (chunk.input != ScheduledChunk::kNoOffset) {
    return chunk.input + chunk.size <= operation.supplied;
  }
  return operation.output != operation.input ||
         std::min(chunk.output + chunk.size, operation.bytes) <= operation.supplied;
}

void Transfers::pump() {
  window_full_ = false;
  if (unsent_.empty()) return;
  const double time = now();
  if (in_flight_.empty()) {
    last_event_at_ = time;
    context_.mesh.recheck_round_trip();
  }
  const size_t window = pacer_.window(context_.mesh.round_trip());
  for (auto next = unsent_.begin(); next != unsent_.end();) {
    Transfer& transfer = *next->second;
    if (!is_next_chunk_supplied(transfer)) {
      ++next;
      continue;
    }
    const size_t room = pacer_.window_for_rounds(window, transfer.schedule.round_cost());
    // This exception keeps the ranks from deadlocking. See the header.
    const bool is_exempt =
        &transfer == &transfers_.begin()->second && transfer.chunks_in_flight == 0;
    window_full_ = charged_bytes_ >= room && !is_exempt;
    if (window_full_) return;
    send_next(transfer, time);
    if (transfer.schedule.empty()) next = unsent_.erase(next);
  }
}

void Transfers::send_next(Transfer& transfer, double time) {
  ScheduledChunk chunk = transfer.schedule.front();
  transfer.schedule.pop();
  const size_t dense_cost = chunk.cost;
  const Operation& operation = transfer.tensors.operation();
  if (Route::of(chunk.header).is_encoded) {
    const Span span{chunk.input, chunk.size};
    ChunkSpec spec = spec_for(operation, span);
    spec.occasion = ChunkKey::of(chunk.header).flow;
    context_.send_spec(chunk.relay, spec);
    context_.mesh.send(
        chunk.relay, chunk.header,
        encode_chunk(operation, spec, span, transfer.tensors.input(), context_.pool));
  } else {
    Buffer piece = piece_for(transfer, chunk);
    if (transfer.density < 1) {
      const double own = piece.empty() ? 0 : density_of(piece);
      const double density = std::max({transfer.density, own, kMinDensity});
      chunk.cost = static_cast<size_t>(std::ceil(static_cast<double>(chunk.cost) * density));
    }
    context_.mesh.send(chunk.relay, chunk.header, std::move(piece));
  }
  in_flight_.emplace(ChunkKey::of(chunk.header),
                     SentChunk{&transfer, chunk, dense_cost, transfer.chunks_sent++, time});
  ++transfer.chunks_in_flight;
  transfer.last_sent_at = time;
  if (transfer.charged_bytes == 0) charged_.emplace(transfer.order, &transfer);
  transfer.charged_bytes += chunk.cost;
  charged_bytes_ += chunk.cost;
}

Buffer Transfers::piece_for(const Transfer& transfer, const ScheduledChunk& chunk) {
  if (chunk.input == ScheduledChunk::kNoOffset) return {};
  const Operation& operation = transfer.tensors.operation();
  // The source of a copy gets no result back, so it fills its own output here.
  if (chunk.header.op == Op::kCopy && chunk.output != ScheduledChunk::kNoOffset) {
    operation.write_output(chunk.output, chunk.size, operation.input + chunk.input);
  }
  if (operation.sends_as_it_is()) return transfer.tensors.input().slice(chunk.input, chunk.size);
  Buffer scaled = context_.pool.take(chunk.size);
  operation.read_input(chunk.input, chunk.size, scaled.data());
  return scaled;
}

Buffer Transfers::output_for(const Header& header) const {
  const auto found = in_flight_.find(ChunkKey::of(header));
  if (found == in_flight_.end()) return {};
  const ScheduledChunk& chunk = found->second.chunk;
  const TensorLease& tensors = found->second.transfer->tensors;
  const Route route = Route::of(chunk.header);
  if (!route.wants_result || route.is_encoded || !tensors.operation().receives_as_it_is()) {
    return {};
  }
  return tensors.output().slice(chunk.output, chunk.size);
}

void Transfers::on_result(const Header& header, const Buffer& payload) {
  const auto entry = in_flight_.extract(ChunkKey::of(header));
  if (entry.empty()) throw Garbled();
  const SentChunk& sent = entry.mapped();
  const ScheduledChunk& chunk = sent.chunk;
  Operation& operation = sent.transfer->tensors.operation();
  if (Route::of(chunk.header).is_encoded) {
    decode_result(operation, {chunk.output, chunk.size}, payload, context_.handlers);
  } else if (Route::of(chunk.header).wants_result) {
    if (payload.size() != chunk.size) throw Garbled();
    operation.write_output(chunk.output, chunk.size, payload.data());
  }
  if (chunk.output != ScheduledChunk::kNoOffset) {
    context_.operation_table.fill(operation, chunk.output, chunk.size);
  }
  release_window(sent);
  measure(HostResult::of(header), sent, payload.size());
  retire_if_done(*sent.transfer);
}

void Transfers::release_window(const SentChunk& sent) {
  Transfer& transfer = *sent.transfer;
  const ScheduledChunk& chunk = sent.chunk;
  --transfer.chunks_in_flight;
  if (sent.number >= transfer.first_charged) {
    transfer.charged_bytes -= chunk.cost;
    charged_bytes_ -= chunk.cost;
    if (transfer.charged_bytes == 0) charged_.erase(transfer.order);
  }
  if (!unsent_.empty()) release_overtaken(sent);
}

void Transfers::measure(HostResult result, const SentChunk& sent, size_t received_bytes) {
  Transfer& transfer = *sent.transfer;
  const ScheduledChunk& chunk = sent.chunk;
  const Route route = Route::of(chunk.header);
  if (route.hosts == 1) return;  // The chunk never crossed this host's link.
  const double time = now();
  Delivery delivery;
  delivery.bytes = chunk.cost;
  delivery.site = chunk.site;
  delivery.is_own_site = chunk.site == context_.where.site;
  delivery.latency = time - sent.sent_at;
  delivery.elapsed = time - std::exchange(last_event_at_, time);
  delivery.backlog = window_full_;
  delivery.waited = static_cast<double>(result.waited_ns) / 1e9;
  delivery.speed = speed_of_site(context_.topology, transfer.speeds, chunk.site);
  if (route.is_encoded) {
    if (transfer.tensors.operation().spec.service == Service::kCompress) return;
    delivery.bytes = received_bytes;
  } else if (result.density != HostResult::kFullDensity || transfer.density < 1) {
    const double density = result.density / double{HostResult::kFullDensity};
    // The estimate rises at once and falls slowly, so that the window errs on the small side.
    transfer.density = std::max(density, (3 * transfer.density + density) / 4);
    if (density < kMinDensity) return;
    delivery.bytes = static_cast<size_t>(static_cast<double>(sent.dense_cost) * density);
  }
  pacer_.record(delivery, context_.mesh.round_trip());
  if (!transfer.loads_all_links) return;
  // A chunk that this host sums stands for the other hosts' chunks, which do cross its link.
  if (!delivery.is_own_site) size_on_link_ = result.size_on_link;
  delivery.bytes = chunk.size * size_on_link_ / HostResult::kFullDensity;
  balancer_.record(delivery);
}

// Stops charging the chunks of less urgent transfers that left before `sent` and still have no
// result. They may be waiting for ranks that turned to the more urgent operation sooner. So they no
// longer occupy a link, and must not narrow the urgent operation's window.
void Transfers::release_overtaken(const SentChunk& sent) {
  const Order& last_urgent = std::max(sent.transfer->order, unsent_.begin()->first);
  for (auto it = charged_.upper_bound(last_urgent); it != charged_.end();) {
    Transfer& overtaken = *it->second;
    if (overtaken.last_sent_at > sent.sent_at) {
      ++it;
      continue;
    }
    charged_bytes_ -= std::exchange(overtaken.charged_bytes, 0);
    overtaken.first_charged = overtaken.chunks_sent;
    it = charged_.erase(it);
  }
}

void Transfers::retire_if_done(Transfer& transfer) {
  if (transfer.chunks_in_flight != 0 || !transfer.schedule.empty()) return;
  transfer.tensors.finish();
  transfers_.erase(Order(transfer.order));
}

}  // namespace bps

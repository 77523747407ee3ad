#include "ps_core/data/transfers.h"

#include <algorithm>
#include <cmath>

#include "ps_core/coding/zero_runs.h"
#include "ps_core/data/parcels.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

// A sparser chunk still counts as this. Its time is the processor's, and not the link's.
constexpr double kLeastDensity = 1.0 / 8;

}  // namespace

void Transfers::start(const std::shared_ptr<Operation>& operation, const Plan& plan) {
  const Order order{~plan.priority, plan.sequence, plan.id};
  const bool loads_all_links = operation->signature.kind == Kind::kAllReduce &&
                               operation->group->size() == post_.topology.ranks() &&
                               plan.absent.empty() && operation->recipe.service == Service::kNone;
  const bool without_spares =
      !plan.speeds.empty() && *std::max_element(plan.speeds.begin(), plan.speeds.end()) == 0;
  Transfer& transfer =
      transfers_
          .emplace(order, Transfer{order, TensorLease(post_.ledger, operation),
                                   Itinerary(post_.topology, post_.where, *operation, plan),
                                   loads_all_links, without_spares})
          .first->second;
  if (!transfer.itinerary.empty()) unsent_.emplace(order, &transfer);
  retire_if_done(transfer);
}

// An input that is still being written must be neither read nor overwritten.
bool Transfers::is_supplied(const Transfer& transfer) {
  const Operation& operation = transfer.tensors.operation();
  if (operation.supplied == operation.bytes) return true;
  const Leg& leg = transfer.itinerary.front();
  if (leg.input != Leg::kNowhere) return leg.input + leg.size <= operation.supplied;
  return operation.output != operation.input ||
         std::min(leg.output + leg.size, operation.bytes) <= operation.supplied;
}

void Transfers::pump() {
  window_full_ = false;
  if (unsent_.empty()) return;
  const double time = now();
  if (flights_.empty()) {
    clock_ = time;
    post_.mesh.recheck_round_trip();
  }
  const size_t window = pacer_.window(post_.mesh.round_trip());
  for (auto next = unsent_.begin(); next != unsent_.end();) {
    Transfer& transfer = *next->second;
    if (!is_supplied(transfer)) {
      ++next;
      continue;
    }
    // With less than two rounds in flight, some servers would wait.
    const size_t least = 2 * transfer.itinerary.round_cost() / post_.site.lanes;
    const bool exempt = &transfer == &transfers_.begin()->second && transfer.in_flight == 0;
    window_full_ = charged_ >= std::max(window, least) && !exempt;
    if (window_full_) return;
    send_next(transfer, time);
    if (transfer.itinerary.empty()) next = unsent_.erase(next);
  }
}

void Transfers::send_next(Transfer& transfer, double time) {
  Leg leg = transfer.itinerary.front();
  transfer.itinerary.pop();
  const Operation& operation = transfer.tensors.operation();
  if (Route::of(leg.header).form == Form::kParcel) {
    const Span span{leg.input, leg.size};
    Recipe recipe = recipe_for(operation, span);
    recipe.occasion = leg.header.id;
    post_.send(leg.relay, leg.header, recipe,
               parcel_for(operation, recipe, span, transfer.tensors.input(), post_.pool));
  } else {
    Buffer piece = piece_for(transfer, leg);
    if (transfer.density < 1) {
      const double density = std::max({transfer.density, density_of(piece), kLeastDensity});
      leg.cost = static_cast<size_t>(std::ceil(static_cast<double>(leg.cost) * density));
    }
    post_.mesh.send(leg.relay, leg.header, std::move(piece));
  }
  flights_.emplace(ChunkKey{leg.header.id, leg.header.chunk},
                   Flight{&transfer, leg, transfer.sent++, time});
  ++transfer.in_flight;
  transfer.last_sent = time;
  if (transfer.charged == 0) charged_transfers_.emplace(transfer.order, &transfer);
  transfer.charged += leg.cost;
  charged_ += leg.cost;
}

Buffer Transfers::piece_for(const Transfer& transfer, const Leg& leg) {
  if (leg.input == Leg::kNowhere) return {};
  const Operation& operation = transfer.tensors.operation();
  if (leg.header.op == Op::kCopy && leg.output != Leg::kNowhere) {
    operation.write_output(leg.output, leg.size, operation.input + leg.input);
  }
  if (operation.sends_as_it_is()) return transfer.tensors.input().slice(leg.input, leg.size);
  Buffer scaled = post_.pool.take(leg.size);
  operation.read_input(leg.input, leg.size, scaled.data());
  return scaled;
}

Buffer Transfers::output_for(const Header& header) const {
  const auto found = flights_.find({header.id, header.chunk});
  if (found == flights_.end()) return {};
  const Leg& leg = found->second.leg;
  const TensorLease& tensors = found->second.transfer->tensors;
  const Route route = Route::of(leg.header);
  if (!route.wants_result || route.form == Form::kParcel ||
      !tensors.operation().receives_as_it_is())
    return {};
  return tensors.output().slice(leg.output, leg.size);
}

void Transfers::on_result(const Header& header, const Buffer& payload) {
  const auto entry = flights_.extract({header.id, header.chunk});
  if (entry.empty()) throw Garbled();
  const Flight& flight = entry.mapped();
  const Leg& leg = flight.leg;
  Operation& operation = flight.transfer->tensors.operation();
  if (Route::of(leg.header).form == Form::kParcel) {
    take_parcel(operation, {leg.output, leg.size}, payload, post_.services);
  } else if (Route::of(leg.header).wants_result) {
    if (payload.size() != leg.size) throw Garbled();
    operation.write_output(leg.output, leg.size, payload.data());
  }
  if (leg.output != Leg::kNowhere) post_.ledger.fill(operation, leg.output, leg.size);
  settle(flight);
  measure(header, flight, payload.size());
  retire_if_done(*flight.transfer);
}

void Transfers::settle(const Flight& flight) {
  Transfer& transfer = *flight.transfer;
  const Leg& leg = flight.leg;
  --transfer.in_flight;
  if (flight.number >= transfer.charged_from) {
    transfer.charged -= leg.cost;
    charged_ -= leg.cost;
    if (transfer.charged == 0) charged_transfers_.erase(transfer.order);
  }
  if (!unsent_.empty()) write_off_behind(flight);
}

void Transfers::measure(const Header& header, const Flight& flight, size_t received) {
  Transfer& transfer = *flight.transfer;
  const Leg& leg = flight.leg;
  const Route route = Route::of(leg.header);
  if (route.hosts == 1) return;  // It says nothing about this host's link.
  const double time = now();
  Delivery delivery{leg.cost,
                    leg.site,
                    time - flight.sent_at,
                    time - std::exchange(clock_, time),
                    window_full_,
                    static_cast<double>(header.extra) / 1e9,
                    transfer.without_spares};
  if (route.form == Form::kParcel) {
    if (transfer.tensors.operation().recipe.service == Service::kCompress) return;
    delivery.bytes = received;
  } else if (header.detail != kFullDensity || transfer.density < 1) {
    const double density = header.detail / double{kFullDensity};
    transfer.density = std::max(density, (3 * transfer.density + density) / 4);
    transfer.loads_all_links = false;
    if (density < kLeastDensity) return;
    delivery.bytes = static_cast<size_t>(static_cast<double>(leg.size) * density);
  }
  pacer_.record(delivery, post_.mesh.round_trip());
  if (transfer.loads_all_links) balancer_.record(delivery, time);
}

// Chunks that left before this one and are still out may be waiting for ranks that turned to the
// more urgent operation sooner. They no longer occupy a link, and must not narrow its window.
void Transfers::write_off_behind(const Flight& flight) {
  const Order& last_urgent = std::max(flight.transfer->order, unsent_.begin()->first);
  for (auto it = charged_transfers_.upper_bound(last_urgent); it != charged_transfers_.end();) {
    Transfer& behind = *it->second;
    if (behind.last_sent > flight.sent_at) {
      ++it;
      continue;
    }
    charged_ -= std::exchange(behind.charged, 0);
    behind.charged_from = behind.sent;
    it = charged_transfers_.erase(it);
  }
}

void Transfers::retire_if_done(Transfer& transfer) {
  if (transfer.in_flight != 0 || !transfer.itinerary.empty()) return;
  transfer.tensors.finish();
  transfers_.erase(Order(transfer.order));
}

}  // namespace bps

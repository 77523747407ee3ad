#include "ps_core/data/transfers.h"

#include "ps_core/thread.h"

namespace bps {
namespace {

void copy_into(const Buffer& output, const Buffer& result) {
  if (result.size() != output.size()) throw Garbled();
  if (result.data() != output.data()) std::memcpy(output.data(), result.data(), result.size());
}

}  // namespace

void Transfers::start(std::shared_ptr<Operation> operation, const Plan& plan) {
  const Signature& signature = operation->signature;
  const Order order{~plan.priority, plan.sequence, plan.id};
  Header header{Message::kPart, signature.kind, signature.type.dtype().value_or(DType::kUInt8)};
  header.id = plan.id;
  Transfer& transfer =
      transfers_
          .emplace(order, Transfer{order, header, TensorLease(post_.ledger, std::move(operation)),
                                   Layout(post_.topology, signature, plan)})
          .first->second;
  skip_others_chunks(transfer);
  if (transfer.next < transfer.layout.chunks()) unsent_.emplace(order, &transfer);
  retire_if_done(transfer);
}

void Transfers::skip_others_chunks(Transfer& transfer) const {
  for (; transfer.next < transfer.layout.chunks(); ++transfer.next) {
    const Chunk chunk = transfer.layout.chunk(transfer.next);
    if (chunk.size != 0 && post_.site.lane(chunk.stripe) == post_.where.lane) return;
  }
}

void Transfers::pump() {
  if (unsent_.empty()) return;
  const double time = now();
  if (flights_.empty()) {
    clock_ = time;
    post_.mesh.recheck_round_trip();
  }
  const size_t window = pacer_.window(post_.mesh.round_trip());
  while (!unsent_.empty()) {
    Transfer& first = *unsent_.begin()->second;
    // With less than two rounds in flight, some servers would wait.
    const size_t least = 2 * first.layout.round_bytes() / post_.site.lanes;
    const bool exempt = &first == &transfers_.begin()->second && first.in_flight == 0;
    if (charged_ >= std::max(window, least) && !exempt) return;
    send_next(first, time);
    if (first.next == first.layout.chunks()) unsent_.erase(unsent_.begin());
  }
}

void Transfers::send_next(Transfer& transfer, double time) {
  const Chunk chunk = transfer.layout.chunk(transfer.next);
  Header header = transfer.header;
  header.chunk = static_cast<uint32_t>(transfer.next++);
  header.extra = chunk.stripe;
  skip_others_chunks(transfer);
  flights_.emplace(ChunkKey{header.id, header.chunk}, Flight{&transfer, chunk, time});
  ++transfer.in_flight;
  transfer.last_sent = time;
  if (transfer.charged == 0) charged_transfers_.emplace(transfer.order, &transfer);
  transfer.charged += chunk.size;
  charged_ += chunk.size;
  // In a broadcast, the empty pieces of the others say that they are ready for the result.
  const bool contributes =
      header.kind != Kind::kBroadcast || transfer.tensors.operation().signature.root == post_.rank;
  post_.mesh.send(post_.site.owner(chunk.stripe), header,
                  transfer.tensors.input().slice(chunk.offset, contributes ? chunk.size : 0));
}

ChunkMap<Transfers::Flight>::iterator Transfers::find(const Header& header) {
  const auto found = flights_.find({header.id, header.chunk});
  if (found == flights_.end()) throw Garbled();
  return found;
}

Buffer Transfers::output_for(const Header& header) const {
  const auto found = flights_.find({header.id, header.chunk});
  if (found == flights_.end()) return {};
  const Flight& flight = found->second;
  return flight.transfer->tensors.output().slice(flight.chunk.offset, flight.chunk.size);
}

void Transfers::on_part(uint32_t from, const Header& header, Buffer payload) {
  const auto parts =
      parts_.add({header.id, header.chunk}, post_.position_of(from), std::move(payload));
  if (!parts) return;
  const Flight& flight = find(header)->second;
  const Header& own = flight.transfer->header;
  const Buffer output = output_for(header);
  Buffer partial = post_.reducer.on_host(own.kind, own.dtype, *parts, output);
  if (post_.topology.hosts() == 1) {
    Header result = header.as(Message::kResult);
    result.extra = 0;
    return on_result(result, partial);
  }
  // The root's host gets no data back, so it keeps the chunk now.
  if (own.kind == Kind::kBroadcast && !partial.empty()) copy_into(output, partial);
  post_.mesh.send(post_.topology.sites()[flight.chunk.site].owner(flight.chunk.stripe),
                  header.as(Message::kPush), std::move(partial));
}

void Transfers::on_result(const Header& header, const Buffer& payload) {
  const auto found = find(header);
  const Flight flight = found->second;
  const Buffer output = output_for(header);
  if (!payload.empty() || flight.transfer->header.kind != Kind::kBroadcast) {
    copy_into(output, payload);
  }
  if (header.message == Message::kResult) share_result(header, flight, output);
  flights_.erase(found);
  settle(header, flight);
  retire_if_done(*flight.transfer);
}

void Transfers::share_result(const Header& header, const Flight& flight, const Buffer& result) {
  const Signature& signature = flight.transfer->tensors.operation().signature;
  for (uint32_t position = 0; position < post_.site.size(); ++position) {
    if (position == post_.where.position) continue;
    const bool has_it = signature.kind == Kind::kBroadcast &&
                        post_.site.members[position] == static_cast<uint32_t>(signature.root);
    post_.mesh.send(post_.site.endpoint(position, post_.where.lane),
                    header.as(Message::kHostResult), has_it ? Buffer() : result);
  }
}

void Transfers::settle(const Header& header, const Flight& flight) {
  Transfer& transfer = *flight.transfer;
  --transfer.in_flight;
  if (header.chunk >= transfer.charged_from) {
    transfer.charged -= flight.chunk.size;
    charged_ -= flight.chunk.size;
    if (transfer.charged == 0) charged_transfers_.erase(transfer.order);
  }
  if (!unsent_.empty()) write_off_behind(flight);

  const double time = now();
  const Delivery delivery{flight.chunk.size,     flight.chunk.site,
                          time - flight.sent_at, time - std::exchange(clock_, time),
                          !unsent_.empty(),      static_cast<double>(header.extra) / 1e9};
  pacer_.record(delivery, post_.mesh.round_trip());
  if (transfer.header.kind != Kind::kBroadcast) balancer_.record(delivery, time);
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
    behind.charged_from = behind.next;
    it = charged_transfers_.erase(it);
  }
}

void Transfers::retire_if_done(Transfer& transfer) {
  if (transfer.in_flight != 0 || transfer.next < transfer.layout.chunks()) return;
  transfer.tensors.finish();
  transfers_.erase(Order(transfer.order));
}

}  // namespace bps

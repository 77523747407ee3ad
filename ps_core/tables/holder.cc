#include "ps_core/tables/holder.h"

namespace bps {

void Holder::begin_generation(uint64_t generation) {
  known_generation_ = generation;
  for (const auto& [address, rank] : std::exchange(ranks_, {})) rank.link->close();
  for (auto entry = tables_.begin(); entry != tables_.end();) {
    entry->second.forget_ranks();
    entry = entry->second.spec().ends_with_generation ? tables_.erase(entry) : std::next(entry);
  }
}

void Holder::on_message(Link& link, const Label& label, Buffer payload) {
  ReceivedRequest request{link.shared_from_this(), load<RequestHeader>(label.data()),
                          std::move(payload)};
  const RequestHeader& header = request.header;
  if (const uint64_t present = generation_; present != known_generation_) begin_generation(present);
  try {
    if (const auto rank = ranks_.find(&link); rank != ranks_.end()) {
      return on_request(rank->second, std::move(request));
    }
    if (header.request != TableRequest::kHello || header.table != known_generation_) {
      throw Garbled();
    }
    link.tag = static_cast<int>(header.detail);
    ranks_.emplace(&link, Rank{request.link, header.step != 0});
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void Holder::on_request(Rank& rank, ReceivedRequest request) {
  const RequestHeader& header = request.header;
  request.is_remote = rank.is_remote;
  if (rank.is_remote) TableTraffic::count(context_.traffic.received, request.payload.size());
  if (header.request == TableRequest::kPing) return context_.reply(request);
  if (header.request == TableRequest::kDrop) {
    tables_.erase(header.table);
    rank.other_specs.erase(header.table);
    return context_.reply(request);
  }
  if (header.request == TableRequest::kOpen) {
    const auto spec = Reader(request.payload).get<TableSpec>();
    if (!spec.is_valid()) throw Garbled();
    if (!(tables_.try_emplace(spec.key, spec, context_).first->second.spec() == spec)) {
      rank.other_specs.insert(spec.key);
    }
    return;
  }
  if (rank.other_specs.count(header.table) != 0) {
    return context_.reply(request, {}, Refusal::kOtherSpec);
  }
  const auto table = tables_.find(header.table);
  if (table == tables_.end()) throw Garbled();
  table->second.on_request(std::move(request));
}

}  // namespace bps

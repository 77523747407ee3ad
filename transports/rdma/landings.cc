#include "transports/rdma/landings.h"

#include <algorithm>

namespace bps::rdma {

using State = Landing::State;

Landings::Landings(size_t limit, Arena::Registrar& registrar)
    : arena_(Arena::Shape::for_payloads(limit, /*lends=*/true), registrar) {}

Buffer Landings::take(size_t size) {
  // Standing grants do not count, since they may stay unused until this payload has come.
  if (expected_bytes_ >= standing_bytes_ + arena_.limit() / 2) return {};
  Buffer buffer = arena_.take(size);
  if (!buffer.empty() || quarantine_.empty()) return buffer;
  shrink_quarantine_to(0);
  return arena_.take(size);
}

Buffer Landings::take_standing(size_t size) {
  if (standing_bytes_ + size > standing_limit()) return {};
  Buffer buffer = take(size);
  if (buffer.empty() || !can_spare(buffer)) return {};
  standing_bytes_ += size;
  return buffer;
}

uint32_t Landings::open(Landing landing) {
  if (closed_.empty()) {
    if (landings_.size() == kMaxLandings) throw std::length_error("too many writes are under way");
    closed_.push_back(static_cast<uint32_t>(landings_.size()));
    landings_.emplace_back().id = closed_.back();
  }
  Landing& place = landings_[closed_.front()];
  closed_.pop_front();
  landing.id = place.id + kMaxLandings;
  place = std::move(landing);
  ++expected_;
  if (!place.buffer.is_borrowed()) expected_bytes_ += place.buffer.size();
  return place.id;
}

void Landings::stop_expecting(Landing& landing, State next) {
  if (std::exchange(landing.state, next) != State::kExpected) return;
  --expected_;
  if (!landing.buffer.is_borrowed()) expected_bytes_ -= landing.buffer.size();
}

const Landing* Landings::on_landed(uint32_t id) {
  if (id % kMaxLandings >= landings_.size()) return nullptr;
  Landing& landing = landings_[id % kMaxLandings];
  if (landing.id != id) return nullptr;
  if (landing.state == State::kQuarantined) close(id);
  if (landing.state != State::kExpected) return nullptr;
  stop_expecting(landing, State::kLanded);
  return &landing;
}

Buffer Landings::close(uint32_t id) {
  Landing& landing = landings_[id % kMaxLandings];
  if (landing.state == State::kQuarantined) {
    quarantine_.erase(std::find(quarantine_.begin(), quarantine_.end(), id));
    quarantined_bytes_ -= landing.buffer.size();
  }
  stop_expecting(landing, State::kClosed);
  closed_.push_back(id % kMaxLandings);
  landing.own_region.reset();
  return std::exchange(landing.buffer, {});
}

void Landings::quarantine(uint32_t id) {
  Landing& landing = landings_[id % kMaxLandings];
  stop_expecting(landing, State::kQuarantined);
  quarantine_.push_back(id);
  quarantined_bytes_ += landing.buffer.size();
  shrink_quarantine_to(arena_.limit() / 8);
}

void Landings::shrink_quarantine_to(size_t bytes) {
  while (quarantined_bytes_ > bytes) {
    arena_.write_off(close(quarantine_.front()));
    closed_.pop_back();  // The write may come at any time, so no other landing may get its id.
  }
}

}  // namespace bps::rdma

#include "ps_core/watch/journal.h"

#include <algorithm>
#include <utility>

namespace bps {

void Journal::change(State state) {
  state_ = state;
  changed_.notify_all();
}

void Journal::arm(uint64_t first_step, uint64_t end_step) {
  const std::lock_guard lock(mutex_);
  first_step_ = first_step;
  end_step_ = end_step;
  records_ = Writer();
  services_.clear();
  change(first_step == 0 ? State::kOpen : State::kArmed);
}

void Journal::close() {
  const std::lock_guard lock(mutex_);
  change(State::kClosed);
}

void Journal::reach_step(uint64_t step) {
  const std::lock_guard lock(mutex_);
  if (state() == State::kArmed && step >= first_step_) {
    // The count may jump, and the recording must not be the shorter for that.
    end_step_ += std::min(step - first_step_, UINT64_MAX - end_step_);
    change(State::kOpen);
  }
  if (is_open() && step >= end_step_) change(State::kClosing);
}

void Journal::close_if_closing() {
  if (state() != State::kClosing) return;
  const std::lock_guard lock(mutex_);
  if (state() == State::kClosing) change(State::kClosed);
}

void Journal::add_chunk(uint32_t lane, uint64_t plan, double from, double to, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!has_room()) return;
  Service& service = services_.try_emplace(lane, Service{from, to, 0, 0, plan}).first->second;
  if (service.plan != plan) end_service(lane, std::exchange(service, {from, to, 0, 0, plan}));
  service.to = to;
  service.work += to - from;
  service.bytes += bytes;
}

void Journal::end_service(uint32_t lane, const Service& service) {
  append(records_, Record::kService, service.from, service.to, service.work, service.bytes,
         service.plan, lane);
}

std::pair<Journal::State, Writer> Journal::take(State known, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return state() != known; });
  for (const auto& [lane, service] : std::exchange(services_, {})) end_service(lane, service);
  return {state(), std::exchange(records_, Writer())};
}

}  // namespace bps

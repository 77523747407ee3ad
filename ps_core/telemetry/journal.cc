#include "ps_core/telemetry/journal.h"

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
  open_services_.clear();
  change(first_step == 0 ? State::kOpen : State::kArmed);
}

void Journal::close() {
  const std::lock_guard lock(mutex_);
  change(State::kClosed);
}

void Journal::reach_step(uint64_t step) {
  const std::lock_guard lock(mutex_);
  if (state() == State::kArmed && step >= first_step_) {
    // If the step count has jumped past first_step_, move the end too, to record as many steps.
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

void Journal::add_chunk(uint32_t io_thread, uint64_t plan, double from, double to, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!has_room()) return;
  const ServiceRecord fresh{from, to, 0, 0, plan, io_thread};
  ServiceRecord& service = open_services_.try_emplace(io_thread, fresh).first->second;
  if (service.plan != plan) append(records_, Record::kService, std::exchange(service, fresh));
  service.ended = to;
  service.work += to - from;
  service.bytes += bytes;
}

std::pair<Journal::State, Writer> Journal::take(State known, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return state() != known; });
  for (const auto& [io_thread, service] : std::exchange(open_services_, {})) {
    append(records_, Record::kService, service);
  }
  return {state(), std::exchange(records_, Writer())};
}

}  // namespace bps

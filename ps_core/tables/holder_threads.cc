#include "ps_core/tables/holder_threads.h"

#include "ps_core/failure.h"
#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

// The seconds are counted and not timed, since the whole process may be paused meanwhile.
void exit_unless_ended(const std::future<void>& ended, double seconds) {
  for (int waited = 0; waited < seconds; ++waited) {
    if (ended.wait_for(std::chrono::seconds(1)) == std::future_status::ready) return;
  }
  exit_with_error(
      "This role exits at once, since the thread that holds tables has not stopped. It may be "
      "stuck in the network's library or driver.");
}

}  // namespace

HolderThreads::HolderThreads(VanOptions options, std::vector<std::string> listen_addresses,
                             size_t memory_limit)
    : options_(std::move(options)),
      listen_addresses_(std::move(listen_addresses)),
      budget_(memory_limit) {}

std::vector<EndpointAddress> HolderThreads::serve(uint64_t generation) {
  const std::lock_guard lock(mutex_);
  generation_ = generation;
  if (!lanes_.empty() || is_stopping_) return addresses_;
  for (const std::string& where : listen_addresses_) {
    Lane& lane = lanes_.emplace_back();
    lane.holder = std::make_unique<Holder>(lane.pool, budget_, traffic_, generation_);
    VanOptions options = options_;
    options.devices = options.devices.for_thread(lanes_.size() - 1, listen_addresses_.size());
    lane.vans = std::make_unique<VanPair>(lane.poller, lane.pool, *lane.holder, options);
    addresses_.push_back(lane.vans->listen(where));
    lane.thread = start_thread("bps-holder", [this, &lane] { run(lane); });
  }
  return addresses_;
}

// After a failure the links close, and the ranks have the scheduler drop this process.
void HolderThreads::run(Lane& lane) {
  try {
    while (!is_stopping_) lane.vans->poll(std::chrono::seconds(10));
  } catch (const std::exception& error) {
    log(Level::kError, system_failure("The thread that holds tables", error).what());
  }
  lane.holder.reset();  // It may have buffers that belong to the vans.
  lane.vans.reset();
  lane.ending.set_value();
}

void HolderThreads::stop() {
  const std::lock_guard lock(mutex_);
  is_stopping_ = true;
  for (const Lane& lane : lanes_) lane.poller.wake();
  for (Lane& lane : lanes_) {
    if (!lane.thread.joinable()) continue;
    exit_unless_ended(lane.ending.get_future(), std::max(kStopSeconds, options_.timeout));
    lane.thread.join();
  }
  lanes_.clear();
}

}  // namespace bps

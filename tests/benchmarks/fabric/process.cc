#include "tests/benchmarks/fabric/process.h"

#include <ctime>

#include "tests/benchmarks/fabric/payloads.h"

namespace bps::simulated {
namespace {

double real_time() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

}  // namespace

// Replaces Balancer::speeds(). Until its first reading, the balancer has the hosts sum a little
// although there are enough spares. That takes a quarter of a second, which no simulation reaches.
std::vector<uint8_t> full_speeds(const Balancer* balancer) asm("__wrap__ZNK3bps8Balancer6speedsEv");
std::vector<uint8_t> full_speeds(const Balancer* /*balancer*/) { return {}; }

Process::Process(Host own, uint32_t io_threads) : host(std::move(own)) {
  DeviceOptions devices;  // With the memory that a role has by default.
  devices.memory_bytes = std::max(devices.memory_bytes / io_threads, size_t{128} << 20);
  fabric.opening = &host;
  for (uint32_t i = 0; i < io_threads; ++i) {
    Thread& thread = threads_.emplace_back(*this);
    Sleeper::running = &thread;
    thread.endpoint = std::make_unique<test::SteppedEndpoint>(
        thread.poller, VanOptions{"verbs", 60, devices.for_thread(i, io_threads), {}}, "host:0");
  }
}

std::vector<EndpointAddress> Process::addresses() const {
  std::vector<EndpointAddress> all;
  all.reserve(threads_.size());
  for (const Thread& thread : threads_) all.push_back(thread.endpoint->address());
  return all;
}

void Process::start(const Topology& topology, uint32_t roster_index) {
  for (uint32_t i = 0; i < threads_.size(); ++i) {
    Thread& thread = threads_[i];
    thread.endpoint->start(topology, topology.endpoint_of(roster_index, i), *this, operation_table_,
                           Lossless::kOff);
    thread.wake();
  }
}

std::shared_ptr<Operation> Process::submit(Request request) {
  const EndpointContext& context = threads_[0].endpoint->context();
  auto operation = std::make_shared<Operation>(std::move(request), context.topology, context.rank);
  operation_table_.open({operation});
  const uint32_t thread = context.site.io_thread(stripe_of(context.topology, *operation));
  threads_[thread].post({IoTask::kSubmit, operation});
  return operation;
}

void Process::on_planned(const std::shared_ptr<Operation>& operation, Plan plan) {
  operation->io_threads_left = threads_.size();
  const IoTask task{IoTask::kTransfer, operation, std::make_shared<Plan>(std::move(plan))};
  for (Thread& thread : threads_) thread.post(task);
}

void Process::Thread::post(IoTask task) {
  endpoint->post(std::move(task));
  wake();
}

void Process::Thread::take_turn() {
  const double began = real_time();
  process.turns += endpoint->run();
  process.cpu_seconds += real_time() - began;
  process.bytes_copied += std::exchange(simulated::bytes_copied, 0);
}

}  // namespace bps::simulated

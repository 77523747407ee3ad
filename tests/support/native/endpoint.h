// One real endpoint without a thread of its own. Each run() does what an IoThread does in a job.
// All from the dispatcher down to the vans is the product's code.
#pragma once

#include "ps_core/io/dispatcher.h"

namespace bps::test {

class SteppedEndpoint {
 public:
  SteppedEndpoint(Poller& poller, const VanOptions& options, const std::string& listen_address)
      : mesh_(poller, pool_, options, listen_address) {}

  const EndpointAddress& address() const { return mesh_.address(); }
  // Starts to connect to the peers.
  void start(const Topology& topology, uint32_t self, IoThreadOwner& owner,
             OperationTable& operation_table, Lossless lossless) {
    // make_unique would move the context, whose members refer to each other.
    context_.reset(new EndpointContext{topology, self, mesh_, pool_, operation_table, lossless});
    dispatcher_ = std::make_unique<Dispatcher>(*context_, owner);
    traffic_ = Traffic(topology.sites().size());
    mesh_.connect(topology, self, *dispatcher_, traffic_);
  }
  const EndpointContext& context() const { return *context_; }

  void post(IoTask task) { tasks_.push_back(std::move(task)); }
  // Does all that the endpoint can do without a further message. Returns how many turns that took.
  uint64_t run() {
    uint64_t turns = 0;
    do {
      for (IoTask& task : std::exchange(tasks_, {})) dispatcher_->on_task(std::move(task));
      dispatcher_->pump();
      mesh_.watch_connecting();
      ++turns;
    } while (mesh_.progress());
    return turns;
  }

 private:
  Pool pool_;
  Traffic traffic_;
  Mesh mesh_;
  std::unique_ptr<EndpointContext> context_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::vector<IoTask> tasks_;
};

}  // namespace bps::test

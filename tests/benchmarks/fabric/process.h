// A rank or a server on a simulated host. It does what a Node does in a job.
#pragma once

#include <deque>

#include "tests/benchmarks/fabric/events.h"
#include "tests/benchmarks/fabric/fabric.h"
#include "tests/support/native/endpoint.h"

namespace bps::simulated {

class Process final : IoThreadOwner {
 public:
  Process(Host own, uint32_t io_threads);

  std::vector<EndpointAddress> addresses() const;
  void start(const Topology& topology, uint32_t roster_index);
  bool is_connected() const { return connected_ == threads_.size(); }
  std::shared_ptr<Operation> submit(Request request);

  Host host;
  // Real time in the threads' turns, and what they have copied in them.
  double cpu_seconds = 0;
  uint64_t turns = 0;
  uint64_t bytes_copied = 0;

 private:
  struct Thread final : Sleeper {
    explicit Thread(Process& own) : process(own) {}
    void post(IoTask task);
    void take_turn() override;

    Process& process;
    Poller poller;
    std::unique_ptr<test::SteppedEndpoint> endpoint;
  };

  void on_io_thread_connected() override { ++connected_; }
  void on_io_thread_failure(const Failure& failure) override { throw failure; }
  void on_broken_link(const BrokenLink& link) override { throw std::logic_error(link.reason); }
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override;

  OperationTable operation_table_;
  std::deque<Thread> threads_;
  size_t connected_ = 0;
};

}  // namespace bps::simulated

// A process with one real endpoint, which runs on the test's thread and on the in-process network.
//
// It does what a Node does in a job: it enters operations in the table, and posts their tasks.
#pragma once

#include "tests/support/native/endpoint.h"

namespace bps::test {

class MockProcess final : IoThreadOwner {
 public:
  // A Network must exist.
  explicit MockProcess(Poller& poller);

  const EndpointAddress& address() const { return endpoint_.address(); }
  // Starts to connect to the peers.
  void start(const Roster& roster, uint32_t roster_index);
  const Topology& topology() const { return *topology_; }

  // These two only queue work for run(). submit() throws a Failure if the request is refused.
  std::shared_ptr<Operation> submit(Request request);
  void post(IoTask task) { endpoint_.post(std::move(task)); }

  // Does all that the process can do without a further message.
  void run() { endpoint_.run(); }

  bool is_connected() const { return is_connected_; }
  const std::vector<BrokenLink>& broken_links() const { return broken_links_; }

 private:
  void on_io_thread_connected() override { is_connected_ = true; }
  void on_io_thread_failure(const Failure& /*failure*/) override {}  // run() throws instead.
  void on_broken_link(const BrokenLink& link) override { broken_links_.push_back(link); }
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override;

  OperationTable operation_table_;
  std::unique_ptr<Topology> topology_;
  SteppedEndpoint endpoint_;
  bool is_connected_ = false;
  std::vector<BrokenLink> broken_links_;
};

}  // namespace bps::test

// A process with one real endpoint, which runs on the test's thread and on the in-process network.
//
// It does what Node and IoThread do in a job: it enters operations in the table, posts tasks, and
// runs the dispatcher. All that lies behind the dispatcher is the product's own code.
#pragma once

#include "ps_core/io/dispatcher.h"
#include "transports/poller.h"

namespace bps::test {

class MockProcess final : IoThreadOwner {
 public:
  // A Network must exist.
  explicit MockProcess(Poller& poller);

  const EndpointAddress& address() const { return mesh_.address(); }
  // Starts to connect to the peers.
  void start(const Roster& roster, uint32_t roster_index);
  const Topology& topology() const { return *topology_; }

  // These two only queue work for run(). submit() throws a Failure if the request is refused.
  std::shared_ptr<Operation> submit(Request request);
  void post(IoTask task) { tasks_.push_back(std::move(task)); }

  // Does all that the process can do without a further message.
  void run();

  bool is_connected() const { return is_connected_; }
  const std::vector<BrokenLink>& broken_links() const { return broken_links_; }

 private:
  void on_io_thread_connected() override { is_connected_ = true; }
  void on_io_thread_failure(const Failure& /*failure*/) override {}  // run() throws instead.
  void on_broken_link(const BrokenLink& link) override { broken_links_.push_back(link); }
  void on_planned(const std::shared_ptr<Operation>& operation, Plan plan) override;

  Pool pool_;
  OperationTable operation_table_;
  Traffic traffic_;
  Mesh mesh_;
  std::unique_ptr<Topology> topology_;
  std::unique_ptr<EndpointContext> context_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::vector<IoTask> tasks_;
  bool is_connected_ = false;
  std::vector<BrokenLink> broken_links_;
};

}  // namespace bps::test

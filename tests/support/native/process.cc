#include "tests/support/native/process.h"

namespace bps::test {

MockProcess::MockProcess(Poller& poller) : endpoint_(poller, {"tcp", 60, {}, {}}, "here") {}

void MockProcess::start(const Roster& roster, uint32_t roster_index) {
  topology_ = std::make_unique<Topology>(roster, true);
  endpoint_.start(*topology_, topology_->endpoint_of(roster_index, 0), *this, operation_table_,
                  Lossless::kAuto);
}

std::shared_ptr<Operation> MockProcess::submit(Request request) {
  auto operation =
      std::make_shared<Operation>(std::move(request), *topology_, endpoint_.context().rank);
  operation_table_.open({operation});
  if (operation->signature.kind == Kind::kAccess) {  // An access needs no match.
    Plan plan;
    plan.id = mixed(endpoint_.context().self, operation->sequence);
    on_planned(operation, plan);
    return operation;
  }
  if (operation->signature.kind == Kind::kJoin) post({IoTask::kJoin});
  post({IoTask::kSubmit, operation});
  return operation;
}

void MockProcess::on_planned(const std::shared_ptr<Operation>& operation, Plan plan) {
  post({IoTask::kTransfer, operation, std::make_shared<Plan>(std::move(plan))});
}

}  // namespace bps::test

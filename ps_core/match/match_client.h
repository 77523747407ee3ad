// A match client is a rank's side of matching. It sends a match request for each operation, and
// acts on the answer. matcher.h describes the protocol.
//
// Each I/O thread owns one client.
#pragma once

#include <functional>

#include "ps_core/endpoint/context.h"
#include "ps_core/protocol/match_request.h"
#include "ps_core/schedule/layout.h"
#include "ps_core/schedule/pacer.h"

namespace bps {

// The stripe on which an operation is matched. The operation must be submitted to the I/O thread
// of that stripe.
uint32_t stripe_of(const Topology& topology, const Operation& operation);

class MatchClient {
 public:
  using PlanHandler = std::function<void(const std::shared_ptr<Operation>&, Plan)>;

  // `on_plan` takes over each operation whose answer is a plan. The client completes the others.
  MatchClient(EndpointContext& context, const Pacer& pacer, PlanHandler on_plan)
      : context_(context), pacer_(pacer), on_plan_(std::move(on_plan)) {}

  void submit(std::shared_ptr<Operation> operation);
  // Asks to take the request back. This has no effect if the match completes first.
  void withdraw(const Operation& operation);
  // Announces a call of join(). Operations of the whole job no longer wait for this rank, until all
  // ranks have called join().
  void join();
  void on_answer(const Header& header, Buffer payload);

 private:
  struct Unanswered {
    std::shared_ptr<Operation> operation;
    uint64_t joins;      // Of the request's MatchKey.
    size_t eager_bytes;  // What the request takes of the eager budget.
  };

  bool may_be_eager(const Operation& operation) const;
  Header header_for(const Operation& operation) const;
  uint32_t matcher_for(const Operation& operation) const;  // An endpoint of this host.
  static void write_eager_result(Operation& operation, Buffer payload);
  Plan read_plan(Buffer payload) const;

  EndpointContext& context_;
  const Pacer& pacer_;
  PlanHandler on_plan_;
  // By request id, which is the operation's sequence number.
  std::unordered_map<uint64_t, Unanswered> unanswered_;
  size_t eager_bytes_ = 0;  // In all unanswered requests together.
  uint64_t joins_ = 0;
};

}  // namespace bps

// One lane's use of an operation's tensors. The caller gets them back only when the lane has
// finished and no van reads or writes them any more.
#pragma once

#include "ps_core/data/ledger.h"
#include "transports/buffer.h"

namespace bps {

class TensorLease {
 public:
  TensorLease(Ledger& ledger, std::shared_ptr<Operation> operation)
      : state_(new State(ledger, std::move(operation))),
        input_(state_->operation->input, state_->operation->bytes, state_),
        output_(state_->operation->output, state_->operation->output_bytes, state_) {}

  Operation& operation() const { return *state_->operation; }
  const Buffer& input() const { return input_; }
  const Buffer& output() const { return output_; }
  // Without this call the operation stays in flight, for the job's failure to end it.
  void finish() { state_->finished = true; }

 private:
  // Owned by the buffers that point into the tensors.
  struct State final : Lease {
    State(Ledger& owner, std::shared_ptr<Operation> leased)
        : ledger(owner), operation(std::move(leased)) {}
    void returned() noexcept override {
      const std::unique_ptr<State> self(this);
      if (finished && --operation->lanes_left == 0) ledger.complete(*operation);
    }
    Ledger& ledger;
    std::shared_ptr<Operation> operation;
    bool finished = false;
  };

  State* state_;
  Buffer input_;
  Buffer output_;
};

}  // namespace bps

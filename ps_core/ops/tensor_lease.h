// TensorLease: one I/O thread's use of an operation's tensors.
//
// That I/O thread owns the lease. The operation completes, and the caller gets its tensors back,
// only when every I/O thread has called finish() and no van holds a buffer that points into them.
#pragma once

#include "ps_core/ops/operation_table.h"
#include "transports/buffer.h"

namespace bps {

class TensorLease {
 public:
  TensorLease(OperationTable& operation_table, std::shared_ptr<Operation> operation)
      : state_(new State(operation_table, std::move(operation))),
        input_(state_->operation->input, state_->operation->bytes, state_),
        output_(state_->operation->output, state_->operation->output_bytes, state_) {}

  Operation& operation() const { return *state_->operation; }
  const Buffer& input() const { return input_; }
  const Buffer& output() const { return output_; }
  // Without this call the operation stays in flight, until the job's failure ends it.
  void finish() { state_->finished = true; }

 private:
  // The buffers that point into the tensors own this together. The last one calls returned().
  struct State final : Lease {
    State(OperationTable& owner, std::shared_ptr<Operation> leased)
        : operation_table(owner), operation(std::move(leased)) {}
    const Slab* slab() const override {
      const Slab* const given = operation->slab;
      const bool has_both = given != nullptr &&
                            given->contains(operation->input, operation->bytes) &&
                            given->contains(operation->output, operation->output_bytes);
      return has_both ? given : nullptr;
    }
    void returned() noexcept override {
      const std::unique_ptr<State> self(this);
      if (finished && --operation->io_threads_left == 0) operation_table.complete(*operation);
    }
    OperationTable& operation_table;
    std::shared_ptr<Operation> operation;
    bool finished = false;
  };

  State* state_;
  Buffer input_;
  Buffer output_;
};

}  // namespace bps

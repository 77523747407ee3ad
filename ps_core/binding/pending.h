// Pending: Python's handle on one operation. It keeps alive the objects whose memory the operation
// uses. Any Python thread may call it, with the GIL. byteps_like/_core.pyi documents its methods.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <list>

#include "ps_core/binding/memory_claim.h"
#include "ps_core/node/node.h"

namespace bps {

// They keep the input's and the output's memory alive.
using Owners = std::array<pybind11::object, 2>;
using Claims = std::list<MemoryClaim>;

// A result that the core has allocated. Python reads it through the buffer protocol.
struct ResultMemory {
  std::shared_ptr<std::byte> data;
  size_t size;
};

class Pending {
 public:
  Pending(std::shared_ptr<Node> node, std::shared_ptr<Operation> operation, Owners owners,
          Claims claims)
      : node_(std::move(node)),
        operation_(std::move(operation)),
        owners_(std::move(owners)),
        claims_(std::move(claims)) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();

  bool poll() { return node_->wait_done(*operation_, std::chrono::milliseconds(0)); }
  void supply(size_t bytes) { node_->supply(operation_, bytes); }
  void stall_only_if_awaited() { operation_->stalls_only_if_awaited = true; }
  void extend_stall_limit(double seconds) { operation_->stall_limit = seconds; }
  void mark_needed() { node_->operation_table().mark_needed(*operation_); }
  void follow(uint64_t callback_id) { node_->operation_table().follow(*operation_, callback_id); }

  void wait();
  bool wait_unless_deadlocked();
  bool withdraw();
  void release_memory() { claims_.clear(); }

  bool has_failed() const { return operation_->done && operation_->failure; }
  size_t result_bytes() const { return operation_->done ? operation_->output_bytes : 0; }
  std::vector<int64_t> received() const {
    return operation_->done ? operation_->received : std::vector<int64_t>();
  }
  std::optional<ResultMemory> take_memory();
  std::pair<ResultMemory, ResultMemory> take_rows();
  size_t compressed_elements() const { return elements_if_compressed(operation_->bytes); }
  size_t partition_elements() const { return elements_if_compressed(operation_->partition_bytes); }

 private:
  size_t elements_if_compressed(size_t bytes) const;
  template <typename GiveUp>
  bool wait_unless(GiveUp give_up, bool would_yield);

  std::shared_ptr<Node> node_;
  std::shared_ptr<Operation> operation_;
  Owners owners_;
  Claims claims_;
};

void bind_pending(pybind11::module_& module);

}  // namespace bps

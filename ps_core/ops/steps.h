// Steps: counts a rank's training steps, in a fixed amount of memory.
//
// Activity owns it, so it is used under the operation table's lock. The count serves only
// `bps status` and timelines, and never changes a result.
//
// A plugin that knows where steps begin calls announce(). Otherwise steps are inferred from the
// sums: a step begins whenever one tensor, the step marker, is summed again. The first tensor
// starts as the marker. Another tensor becomes the marker if it repeats within one step and its
// bytes add up to the marker's, or if it is larger and appears less often.
//
// A tensor is recognised by its name, or by its shape if its name is new in each step. Tensors of
// equal shape then look like one, so the inferred count can be wrong.
#pragma once

#include <array>

#include "ps_core/ops/operation.h"

namespace bps {

class Steps {
 public:
  // Returns whether the operation begins a step. `is_first` means that no other one is in flight.
  bool count(const Operation& operation, uint64_t name_hash, bool is_first);
  // The next sum begins a step. After the first call, steps are no longer inferred.
  void announce() { is_announced_ = is_due_ = true; }
  uint64_t current() const { return step_; }

 private:
  // When a tensor was last summed. A burst is a run of operations that overlap in time.
  struct Tensor {
    uint64_t key = 0;  // A hash of its name or of its shape.
    uint64_t step = 0;
    uint64_t burst = 0;  // Tensors that are recognised by one shape count once in a burst.
    uint64_t times = 0;  // How often it was summed in that step.
  };
  static constexpr size_t kRemembered = 1024;

  // Whether the name is unlikely to be used again, so that the shape must identify the tensor.
  bool has_one_off_name(const Operation& operation, uint64_t name_hash, bool is_first);

  // Hash tables in which a new entry overwrites whatever it collides with.
  std::array<uint64_t, kRemembered> names_{};
  std::array<Tensor, kRemembered> tensors_{};
  uint64_t step_ = 0;
  uint64_t burst_ = 0;
  uint64_t bursts_of_new_names_ = 0;  // Since a name was last used again.
  uint64_t marker_ = 0;               // The step marker's key.
  size_t marker_bytes_ = 0;
  bool is_announced_ = false;
  bool is_due_ = false;
};

}  // namespace bps

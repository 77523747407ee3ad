// Counts a rank's steps from its sums alone, in a fixed amount of memory.
//
// A step begins whenever one tensor, the marker, comes again. That is the first one at the start.
// It gives way to a tensor that outweighs it by coming several times without it, and to a larger
// one that comes less often. Tensors whose names never return are known by their shapes.
// Equal shapes defeat that, so a plugin that knows where steps begin can say so instead.
#pragma once

#include <array>

#include "ps_core/data/operation.h"

namespace bps {

class Steps {
 public:
  // True if it begins a step. `is_first` says that nothing else is in flight.
  bool count(const Operation& operation, uint64_t name_hash, bool is_first);
  void announce() { is_told_ = is_due_ = true; }  // The next sum begins a step.
  uint64_t current() const { return step_; }

 private:
  struct Tensor {
    uint64_t key = 0;
    uint64_t step = 0;   // These two are of its last coming.
    uint64_t burst = 0;  // Of one shape, those that are in flight together count once.
    uint64_t times = 0;  // In that step.
  };
  static constexpr size_t kRemembered = 1024;

  bool has_passing_name(const Operation& operation, uint64_t name_hash, bool is_first);

  std::array<uint64_t, kRemembered> names_{};
  std::array<Tensor, kRemembered> tensors_{};
  uint64_t step_ = 0;
  uint64_t burst_ = 0;
  uint64_t bursts_of_new_names_ = 0;
  uint64_t marker_ = 0;
  size_t marker_bytes_ = 0;
  bool is_told_ = false;
  bool is_due_ = false;
};

}  // namespace bps

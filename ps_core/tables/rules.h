// The update rules: what one step does to one row. Any thread may call these functions.
//
// A rule has no count of steps. The ranks work bias corrections and decays into its numbers, and so
// one rule serves the optimizers of all frameworks. Each value is computed by the same IEEE
// operations on every processor.
#pragma once

#include "ps_core/tables/spec.h"

namespace bps {

// In the formulas, w is a row, g its gradient, and m and v are its state, which starts as zeros.
struct Rule {
  // Checkpoints store these numbers.
  enum Kind : uint8_t {
    kSgd,             // w -= lr g
    kMomentum,        // m = momentum m + gain g; w -= lr m, or w -= lr (gain g + momentum m)
    kAdagrad,         // v += g^2; w -= lr g / (sqrt(v + offset) + eps)
    kRowwiseAdagrad,  // The same with one v for the row, which grows by the mean of g^2.
    kAdam,            // m += rate1 (g - m); v += rate2 (g^2 - v); w -= lr m / (sqrt(v) + eps)
    kFtrl,            // McMahan et al. (2013), with v + offset as the sum of squares.
  };

  Kind kind = kSgd;
  float lr = 0;
  float weight_decay = 0;  // Before any rule: g += weight_decay w, and then w *= shrink.
  float shrink = 1;
  float momentum = 0;
  float gain = 1;
  bool nesterov = false;
  float offset = 0;
  float eps = 0;
  float rate1 = 0;
  float rate2 = 0;
  float l1 = 0;
  float l2 = 0;
  float l2_shrinkage = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.lr, self.weight_decay, self.shrink, self.momentum, self.gain,
                    self.nesterov, self.offset, self.eps, self.rate1, self.rate2, self.l1, self.l2,
                    self.l2_shrinkage);
  }
};

// The size of a row's state, which is float32 whatever the row's type.
size_t state_bytes(Rule::Kind kind, size_t width);

// Updates a row and its state. `gradient` may be overwritten.
void update_row(const Rule& rule, size_t width, float* row, float* state, float* gradient);

// Rounds to bfloat16, up or down with the odds that keep the mean. Rounding to the nearest value
// would lose every update below 1/512 of a weight. The draws depend only on `seed`.
void round_stochastically(const float* values, uint32_t count, uint32_t seed, uint16_t* rounded);

}  // namespace bps

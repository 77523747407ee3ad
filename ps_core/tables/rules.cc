#include "ps_core/tables/rules.h"

#include <cmath>

namespace bps {
namespace {

// Each function takes the rule by value, so that the compiler knows that no store changes it.

void decay(const Rule rule, size_t width, float* w, float* g) {
#pragma omp simd
  for (size_t i = 0; i < width; ++i) {
    g[i] += rule.weight_decay * w[i];
    w[i] *= rule.shrink;
  }
}

void descend(float lr, size_t width, float* w, const float* g) {
#pragma omp simd
  for (size_t i = 0; i < width; ++i) w[i] -= lr * g[i];
}

void momentum(const Rule rule, size_t width, float* w, float* m, float* g) {
#pragma omp simd
  for (size_t i = 0; i < width; ++i) {
    m[i] = rule.momentum * m[i] + rule.gain * g[i];
    g[i] = rule.gain * g[i] + rule.momentum * m[i];
  }
  descend(rule.lr, width, w, rule.nesterov ? g : m);
}

void adagrad(const Rule rule, size_t width, float* w, float* v, const float* g) {
#pragma omp simd
  for (size_t i = 0; i < width; ++i) {
    v[i] += g[i] * g[i];
    w[i] -= rule.lr * (g[i] / (std::sqrt(v[i] + rule.offset) + rule.eps));
  }
}

// The order of the additions is written out, since the compiler's own would follow the processor.
float sum_of_squares(size_t width, const float* g) {
  constexpr size_t kLanes = 8;
  std::array<float, kLanes> sums{};
  size_t done = 0;
  for (; done + kLanes <= width; done += kLanes) {
#pragma omp simd
    for (size_t i = 0; i < kLanes; ++i) sums[i] += g[done + i] * g[done + i];
  }
  float total = 0;
  for (; done < width; ++done) total += g[done] * g[done];
  for (const float sum : sums) total += sum;
  return total;
}

void rowwise_adagrad(const Rule rule, size_t width, float* w, float* v, const float* g) {
  *v += sum_of_squares(width, g) / static_cast<float>(width);
  descend(rule.lr / (std::sqrt(*v + rule.offset) + rule.eps), width, w, g);
}

void adam(const Rule rule, size_t width, float* w, float* m, float* v, const float* g) {
#pragma omp simd
  for (size_t i = 0; i < width; ++i) {
    m[i] += rule.rate1 * (g[i] - m[i]);
    v[i] += rule.rate2 * (g[i] * g[i] - v[i]);
    w[i] -= rule.lr * (m[i] / (std::sqrt(v[i]) + rule.eps));
  }
}

void ftrl(const Rule rule, size_t width, float* w, float* m, float* v, const float* g) {
  const float lowest = -rule.l1;
#pragma omp simd
  for (size_t i = 0; i < width; ++i) {
    const float old_root = std::sqrt(v[i] + rule.offset);
    v[i] += g[i] * g[i];
    const float root = std::sqrt(v[i] + rule.offset);
    const float linear =
        m[i] + (g[i] + 2 * rule.l2_shrinkage * w[i] - (root - old_root) / rule.lr * w[i]);
    const float capped = linear > rule.l1 ? rule.l1 : linear;
    const float clipped = capped < lowest ? lowest : capped;
    m[i] = linear;
    w[i] = (clipped - linear) / (root / rule.lr + 2 * rule.l2);
  }
}

}  // namespace

size_t state_bytes(Rule::Kind kind, size_t width) {
  if (kind == Rule::kSgd) return 0;
  if (kind == Rule::kRowwiseAdagrad) return sizeof(float);
  return (kind >= Rule::kAdam ? 2 : 1) * width * sizeof(float);
}

void update_row(const Rule& rule, size_t width, float* row, float* state, float* gradient) {
  if (rule.weight_decay != 0 || rule.shrink != 1) decay(rule, width, row, gradient);
  switch (rule.kind) {
    case Rule::kSgd:
      return descend(rule.lr, width, row, gradient);
    case Rule::kMomentum:
      return momentum(rule, width, row, state, gradient);
    case Rule::kAdagrad:
      return adagrad(rule, width, row, state, gradient);
    case Rule::kRowwiseAdagrad:
      return rowwise_adagrad(rule, width, row, state, gradient);
    case Rule::kAdam:
      return adam(rule, width, row, state, state + width, gradient);
    case Rule::kFtrl:
      return ftrl(rule, width, row, state, state + width, gradient);
  }
}

void round_stochastically(const float* values, uint32_t count, uint32_t seed, uint16_t* rounded) {
  constexpr uint32_t kExponent = 0x7f800000;
#pragma omp simd
  for (uint32_t i = 0; i < count; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, values + i, sizeof bits);
    // A carry would turn a NaN into a zero.
    const uint32_t noise = (bits & kExponent) == kExponent ? 0 : scrambled32(seed + i) >> 16;
    rounded[i] = static_cast<uint16_t>((bits + noise) >> 16);
  }
}

}  // namespace bps

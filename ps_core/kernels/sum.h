// Element-wise sums, and their kin. Every kernel gives the same bits:
//  - inputs are added in the order given, and the total is divided once;
//  - a NaN wins a minimum or a maximum;
//  - fp16 and bf16 are added and divided in fp32, then rounded to nearest even;
//  - every NaN comes out as the positive quiet NaN, since processors differ in which they keep;
//  - integers wrap around.
#pragma once

#include <vector>

#include "ps_core/kernels/dtype.h"

namespace bps {

enum class Fold : uint8_t { kAdd, kMin, kMax, kMultiply };

// Of one input, between fp32 and the 16-bit type that the sum names.
enum class Recast : uint8_t { kNone, kWiden, kNarrow };

struct Sum {
  DType dtype;
  const std::byte* const* inputs;  // No alignment is needed.
  size_t input_count;              // At least one.
  std::byte* output;               // May be one of the inputs.
  size_t elements;
  const float* weights = nullptr;  // A factor for each input. Only for fp16 and bf16.
  uint32_t divisor = 1;            // Only for floating-point types.
  Fold fold = Fold::kAdd;
  double factor = 1;  // Of the total, after the division. Only for floating-point types.
  Recast recast = Recast::kNone;
};

struct SumKernel {
  const char* name;
  void (*run)(const Sum&);
};

// Those that this processor can run, fastest first.
const std::vector<SumKernel>& sum_kernels();

// `output` may be `input`. Integers are multiplied in fp64, rounded towards zero and clamped.
void scale(DType dtype, const std::byte* input, std::byte* output, size_t bytes, double factor);

// Between floating-point types, by way of fp32. The two must not overlap.
void convert(DType from, const std::byte* input, DType to, std::byte* output, size_t elements);

void sum_portable(const Sum& sum);
void sum_avx2(const Sum& sum);
void sum_avx512(const Sum& sum);
void sum_neon(const Sum& sum);

}  // namespace bps

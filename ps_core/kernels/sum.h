// Element-wise sums and other reductions. Any thread may call these functions.
//
// Every kernel gives the same bits, because all follow these rules:
//  - inputs are added in the order given, and the total is divided once;
//  - a NaN wins a minimum or a maximum;
//  - fp16 and bf16 are added and divided in fp32, then rounded to nearest even;
//  - every NaN comes out as the positive quiet NaN, since processors differ in which they keep;
//  - integers wrap around.
#pragma once

#include <vector>

#include "ps_core/kernels/dtype.h"

namespace bps {

// How two values become one. The bitwise folds take only uint8, so pass wider integers as bytes.
enum class Fold : uint8_t { kAdd, kMin, kMax, kMultiply, kAnd, kOr, kXor };

// In place of a sum, a kernel can convert one input: from the sum's 16-bit type to fp32, or back.
enum class Recast : uint8_t { kNone, kWiden, kNarrow };

// One task for a kernel: output = fold(inputs[i] x weights[i]) / divisor x factor.
struct Sum {
  DType dtype;
  const std::byte* const* inputs;  // No alignment is needed.
  size_t input_count;              // At least one.
  std::byte* output;               // May be one of the inputs.
  size_t elements;
  const float* weights = nullptr;  // A factor for each input. Only for fp16 and bf16.
  uint32_t divisor = 1;            // Only for floating-point types.
  Fold fold = Fold::kAdd;
  double factor = 1;  // Only for floating-point types.
  Recast recast = Recast::kNone;
};

struct SumKernel {
  const char* name;
  void (*run)(const Sum&);
};

// The kernels that this processor can run, fastest first.
const std::vector<SumKernel>& sum_kernels();

// Multiplies by `factor`. `output` may be `input`. Integers are multiplied in fp64, rounded towards
// zero and clamped.
void scale(DType dtype, const std::byte* input, std::byte* output, size_t bytes, double factor);

// Divides floats as a sum's divisor does. `output` may be `input`.
void divide(DType dtype, const std::byte* input, std::byte* output, size_t bytes, uint32_t divisor);

// Converts between floating-point types, by way of fp32. Input and output must not overlap.
void convert(DType from, const std::byte* input, DType to, std::byte* output, size_t elements);

// The kernels. Call them only through sum_kernels(), which knows what this processor has.
void sum_portable(const Sum& sum);
void sum_avx2(const Sum& sum);
void sum_avx512(const Sum& sum);
void sum_neon(const Sum& sum);

}  // namespace bps

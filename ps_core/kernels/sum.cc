#include "ps_core/kernels/sum.h"

#include "ps_core/kernels/integers.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace bps {

const std::vector<SumKernel>& sum_kernels() {
  static const std::vector<SumKernel> kernels = [] {
    std::vector<SumKernel> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      found.push_back({"avx512", sum_avx512});
    }
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    if (__builtin_cpu_supports("avx2") && (features & bit_F16C) != 0) {
      found.push_back({"avx2", sum_avx2});
    }
#elif defined(__aarch64__)
    found.push_back({"neon", sum_neon});
#endif
    found.push_back({"portable", sum_portable});
    return found;
  }();
  return kernels;
}

void scale(DType dtype, const std::byte* input, std::byte* output, size_t bytes, double factor) {
  Sum sum{dtype, &input, 1, output, bytes / size_of(dtype)};
  sum.factor = factor;
  (is_integer(dtype) ? scale_integers : sum_kernels().front().run)(sum);
}

void divide(DType dtype, const std::byte* input, std::byte* output, size_t bytes,
            uint32_t divisor) {
  Sum sum{dtype, &input, 1, output, bytes / size_of(dtype)};
  sum.divisor = divisor;
  sum_kernels().front().run(sum);
}

}  // namespace bps

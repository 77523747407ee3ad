#include "ps_core/kernels/planes.h"

namespace bps {

const std::vector<PlaneKernel>& plane_kernels() {
  static const std::vector<PlaneKernel> kernels = [] {
    std::vector<PlaneKernel> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2")) {
      found.push_back(kAvx512Planes);
    }
    if (__builtin_cpu_supports("avx2")) found.push_back(kAvx2Planes);
#elif defined(__aarch64__)
    found.push_back(kNeonPlanes);
#endif
    found.push_back(kPortablePlanes);
    return found;
  }();
  return kernels;
}

}  // namespace bps

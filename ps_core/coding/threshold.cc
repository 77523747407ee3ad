#include "ps_core/coding/threshold.h"

#include <array>
#include <limits>

#include "ps_core/coding/vectors.h"
#include "ps_core/kernels/sum.h"

namespace bps {

void clear_small_blocks(DType dtype, std::byte* data, size_t bytes, double threshold) {
  const auto limit =
      static_cast<float>(std::min<double>(threshold, std::numeric_limits<float>::max()));
  const size_t width = size_of(dtype);
  std::array<float, kThresholdBlock> block{};
  for (size_t offset = 0; offset < bytes; offset += kThresholdBlock * width) {
    const size_t count = std::min(kThresholdBlock, (bytes - offset) / width);
    convert(dtype, data + offset, DType::kFloat32, reinterpret_cast<std::byte*>(block.data()),
            count);
    Words exceeds{};
    for_vectors(count, [&](size_t i, size_t filled) {
      exceeds |= ~(magnitudes_of(load_some(&block[i], filled)) <= limit);
    });
    if (!any(exceeds)) std::memset(data + offset, 0, count * width);
  }
}

}  // namespace bps

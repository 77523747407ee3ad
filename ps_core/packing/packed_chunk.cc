#include "ps_core/packing/packed_chunk.h"

#include "ps_core/coding/vectors.h"
#include "ps_core/kernels/sum.h"
#include "ps_core/packing/plane_code.h"
#include "transports/van.h"

namespace bps {
namespace {

// A code that saves less than this fraction of the values is not worth the receiver's time.
constexpr size_t kLeastSaving = 32;
// The tables of a smaller chunk would take most of what the code saves.
constexpr size_t kSmallestCoded = 1024;

struct Prefix {
  uint32_t dense_bytes;  // The chunk's size once it is unpacked.
  uint32_t divisor;      // The receiver divides the values by this.
  uint16_t runs;         // How many Runs follow the prefix.
  uint16_t is_coded;     // 1 if the values are in the plane code, and 0 if they are as they are.
};

size_t values_offset(size_t runs) { return sizeof(Prefix) + runs * sizeof(Run); }

// Writes all but the values.
void write_start(const Buffer& packed, const Runs& present, bool is_coded, uint32_t divisor) {
  store(packed.data(), Prefix{static_cast<uint32_t>(present.dense_bytes), divisor,
                              static_cast<uint16_t>(present.runs.size()), is_coded});
  for (size_t i = 0; i < present.runs.size(); ++i) {
    store(packed.data() + values_offset(i), present.runs[i]);
  }
}

}  // namespace

Buffer pack_lines(const Lines& lines, Pool& pool) {
  const size_t start = values_offset(lines.present.runs.size());
  if (start + lines.values.size() >= lines.present.dense_bytes) return {};
  Buffer packed = pool.take(start + lines.values.size());
  write_start(packed, lines.present, /*is_coded=*/false, 1);
  std::copy_n(lines.values.data(), lines.values.size(), packed.data() + start);
  return packed;
}

Buffer pack_coded(const Lines& lines, DType dtype, uint32_t divisor, Pool& pool) {
  const size_t start = values_offset(lines.present.runs.size());
  const size_t room = lines.values.size() - lines.values.size() / kLeastSaving;
  if (planes_of(dtype) == 0 || lines.values.size() < kSmallestCoded ||
      start + room >= lines.present.dense_bytes) {
    return {};
  }
  const Buffer packed = pool.take(start + room);
  const auto size = PlaneCode(dtype, pool).encode(lines.values, packed.slice(start, room));
  if (!size) return {};
  write_start(packed, lines.present, /*is_coded=*/true, divisor);
  return packed.slice(0, start + *size);
}

Lines unpack(const Buffer& packed, DType dtype, Pool& pool, const Buffer& preferred) {
  if (packed.size() < sizeof(Prefix)) throw Garbled();
  const auto prefix = load<Prefix>(packed.data());
  const size_t start = values_offset(prefix.runs);
  if (start > packed.size() || packed.size() >= prefix.dense_bytes) throw Garbled();
  Runs present{prefix.dense_bytes, std::vector<Run>(prefix.runs)};
  for (size_t i = 0; i < prefix.runs; ++i) {
    present.runs[i] = load<Run>(packed.data() + values_offset(i));
  }
  present.check();
  const size_t bytes = present.value_bytes();
  const Buffer rest = packed.slice(start, packed.size() - start);
  const bool may_divide = prefix.is_coded != 0 && dtype == DType::kFloat32 && prefix.divisor != 0;
  if (prefix.divisor != 1 && !may_divide) throw Garbled();
  if (prefix.is_coded == 0) {
    if (rest.size() != bytes) throw Garbled();
    return {std::move(present), rest};
  }
  if (planes_of(dtype) == 0) throw Garbled();
  const bool fits = bytes == present.dense_bytes && bytes == preferred.size();
  const Buffer values = fits ? preferred : pool.take(bytes);
  PlaneCode(dtype, pool).decode(rest, values);
  if (prefix.divisor != 1) divide(dtype, values.data(), values.data(), bytes, prefix.divisor);
  return {std::move(present), values};
}

}  // namespace bps

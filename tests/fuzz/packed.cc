// The `packed` fuzz target: runs of zeros and the plane code. It reads arbitrary bytes, and real
// chunks with a few changes.
#include "ps_core/packing/packed_chunk.h"
#include "tests/fuzz/heap.h"

namespace bps::test {
namespace {

constexpr size_t kMaxBytes = size_t{80} << 10;

// A repeated pattern, with a few stretches of zeros and of other patterns.
Bytes some_chunk(Script& script, size_t size) {
  Bytes dense = script.repeated(size);
  for (uint32_t left = script.below(8); left != 0 && size != 0; --left) {
    const size_t start = script.get<uint16_t>() % size;
    const Bytes stretch = script.repeated(std::min<size_t>(script.get<uint16_t>(), size - start));
    std::copy(stretch.begin(), stretch.end(), dense.begin() + static_cast<ptrdiff_t>(start));
  }
  return dense;
}

Lines some_lines(Script& script, size_t size, DType dtype, Pool& pool) {
  const Bytes dense = some_chunk(script, size);
  const Lines lines = Lines::without_zeros(buffer_of(dense), pool);
  const Buffer packed = script.flag() ? pack_coded(lines, dtype, 1, pool) : pack_lines(lines, pool);
  if (!packed.empty() && copy_of(unpack(packed, dtype, pool).dense(pool)) != dense) {
    throw std::logic_error("packing has changed a chunk");
  }
  return unpack(script.garbled(packed, kMaxBytes), dtype, pool, exact_buffer(size));
}

// Widens each piece to the union of all pieces' runs, as a summing site does.
void play(Script& script, Pool& pool) {
  const auto dtype = static_cast<DType>(script.below(kDTypes));
  const size_t size = script.get<uint32_t>() % kMaxBytes;
  std::vector<Lines> pieces;
  for (uint32_t left = 1 + script.below(3); left != 0; --left) {
    pieces.push_back(some_lines(script, size, dtype, pool));
  }
  Runs present = pieces[0].present;
  for (const Lines& piece : pieces) present.add(piece.present);
  for (const Lines& piece : pieces) {
    const Lines wider{present, piece.widened(present, pool)};
    if (copy_of(wider.dense(pool)) != copy_of(piece.dense(pool))) {
      throw std::logic_error("widening has changed a chunk");
    }
  }
}

}  // namespace
}  // namespace bps::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return bps::test::play_until_garbled(data, size, bps::test::play);
}

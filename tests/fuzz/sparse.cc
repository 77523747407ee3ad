// Packed chunks and parcels of rows: any bytes, and real ones with a few changes.
#include "ps_core/coding/rows.h"
#include "ps_core/coding/zero_runs.h"
#include "tests/fuzz/heap.h"

namespace bps::fuzz {
namespace {

constexpr size_t kMostBytes = size_t{32} << 10;

Buffer garbled(Script& script, const Buffer& good) {
  Bytes bytes = copy_of(good);
  script.garble(bytes, kMostBytes);
  return buffer_of(bytes);
}

Bytes unpack(const Packed& packed) {
  Bytes dense(packed.present.dense_bytes);
  packed.widen(Runs::all(dense.size()), dense.data());
  return dense;
}

Buffer some_packed(Script& script, size_t size, Pool& pool) {
  Bytes dense(size);
  for (uint32_t left = script.below(8); left != 0 && size != 0; --left) {
    const size_t start = script.get<uint16_t>() % size;
    std::memset(&dense[start], 1, std::min<size_t>(size_t{8} * script.below(256), size - start));
  }
  const Buffer packed = pack(buffer_of(dense), pool);
  if (!packed.empty() && unpack(Packed::read(packed)) != dense) {
    throw std::logic_error("packing has changed a chunk");
  }
  return garbled(script, packed);
}

// As a server does, each piece is widened to the union of all.
void play_packed(Script& script, Pool& pool) {
  const size_t size = script.get<uint16_t>();
  std::vector<Packed> pieces;
  for (uint32_t left = 1 + script.below(3); left != 0; --left) {
    pieces.push_back(Packed::read(some_packed(script, size, pool)));
  }
  Runs present = pieces[0].present;
  for (const Packed& piece : pieces) present.add(piece.present);
  if (!present.is_worth_packing()) return;
  for (const Packed& piece : pieces) {
    const Buffer wider = present.start(pool);
    piece.widen(present, wider.data() + wider.size() - present.value_bytes());
    if (unpack(Packed::read(wider)) != unpack(piece)) {
      throw std::logic_error("widening has changed a chunk");
    }
  }
}

void play_rows(Script& script, Pool& pool) {
  Recipe recipe;
  recipe.service = Service::kMergeRows;
  recipe.dtype = script.get<DType>();
  recipe.elements = script.flag() ? script.get<uint64_t>() : script.below(40);
  recipe.table_rows = script.get<uint64_t>();
  recipe.divisor = script.get<uint32_t>();
  recipe.check();
  std::vector<int64_t> ids(recipe.bytes() < 1024 ? script.below(32) : 0);
  for (int64_t& id : ids) id = script.get<uint8_t>();
  const Buffer values = buffer_of(script.repeated(ids.size() * recipe.bytes()));
  Rows rows(ids, values.data(), recipe.bytes());
  rows.make_room(script.get<uint16_t>());
  constexpr size_t kRounds = 2;
  for (size_t round = 0; round < kRounds; ++round) {
    std::vector<Buffer> parcels(1 + script.below(3));
    for (Buffer& parcel : parcels) {
      parcel = garbled(script, rows.parcel(recipe, round, 1, kRounds, 1 + script.below(2), pool));
    }
    rows.keep(recipe, garbled(script, merge_rows(recipe, parcels, script.flag(), pool)));
  }
  std::vector<int64_t> merged_ids(rows.count());
  Bytes merged(rows.count() * recipe.bytes());
  rows.write_by_id(merged_ids.data(), merged.data());
}

}  // namespace
}  // namespace bps::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bps::fuzz::Script script(data, size);
  bps::Pool pool;
  try {
    (script.flag() ? bps::fuzz::play_rows : bps::fuzz::play_packed)(script, pool);
  } catch (const bps::Garbled&) {
    return 0;
  }
  return 0;
}

// The `rows` fuzz target: encoded chunks of rows. It reads arbitrary bytes, and real chunks with a
// few changes.
#include "ps_core/coding/rows.h"

#include "tests/fuzz/heap.h"

namespace bps::test {
namespace {

constexpr size_t kMaxBytes = size_t{32} << 10;

void play_rows(Script& script, Pool& pool) {
  ChunkSpec spec;
  spec.service = Service::kMergeRows;
  spec.dtype = script.get<DType>();
  spec.elements = script.flag() ? script.get<uint64_t>() : script.below(40);
  spec.table_rows = script.get<uint64_t>();
  spec.divisor = script.get<uint32_t>();
  spec.check();
  std::vector<int64_t> ids(spec.bytes() < 1024 ? script.below(32) : 0);
  for (int64_t& id : ids) id = script.get<uint8_t>();
  const Buffer values = buffer_of(script.repeated(ids.size() * spec.bytes()));
  Rows rows(ids, values.data(), spec.bytes());
  rows.make_room(script.get<uint16_t>());
  constexpr size_t kChunks = 2;
  for (size_t chunk = 0; chunk < kChunks; ++chunk) {
    std::vector<Buffer> encoded_chunks(1 + script.below(3));
    for (Buffer& encoded : encoded_chunks) {
      encoded = script.garbled(rows.encoded(spec, chunk, 1, kChunks, 1 + script.below(2), pool),
                               kMaxBytes);
    }
    rows.keep(spec,
              script.garbled(merge_rows(spec, encoded_chunks, script.flag(), pool), kMaxBytes));
  }
  std::vector<int64_t> merged_ids(rows.count());
  Bytes merged(rows.count() * spec.bytes());
  rows.write_by_id(merged_ids.data(), merged.data());
}

}  // namespace
}  // namespace bps::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return bps::test::play_until_garbled(data, size, bps::test::play_rows);
}

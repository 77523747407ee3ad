// The `compressed` fuzz target: compressors and slots, under any chunk specs that pass their check.
// The slots last for a whole input, so one spec meets the state that another has left or written.
#include "ps_core/coding/chunk_handlers.h"
#include "tests/fuzz/heap.h"
#include "transports/wire.h"

namespace bps::test {
namespace {

// Enough for topk to take its sample. Larger partitions run the same code, only for longer.
constexpr size_t kMaxElements = 17000;
constexpr size_t kMaxBytes = size_t{16} << 10;
constexpr int kMaxSteps = 6;

ChunkSpec some_spec(Script& script, Pool& pool) {
  ChunkSpec spec;
  spec.service = script.flag() ? static_cast<Service>(script.below(8)) : Service::kCompress;
  spec.dtype = static_cast<DType>(script.below(kDTypes));
  spec.elements = script.get<uint8_t>();
  spec.learning_rate = script.below(3);
  spec.loss_scale = script.below(3);
  spec.slot = {0, 0, static_cast<Slot::Field>(script.below(4)), script.flag()};
  spec.coding = {static_cast<Method>(script.below(kMethodNames.size())),
                 script.one_of({1.0, 0.01, 0.5, 7.0, 127.0, 300.0}),
                 script.flag(),
                 script.flag(),
                 script.flag(),
                 script.below(2),
                 script.flag(),
                 script.one_of({0.0, 0.9})};
  spec = Reader(script.garbled(Writer(spec).finish(pool), kMaxBytes)).get<ChunkSpec>();
  spec.check();
  if (spec.elements > kMaxElements) spec.elements = kMaxElements;
  return spec;
}

// Takes one partition from the ranks to the server and back. Each hop may damage it.
void play_partition(Script& script, ChunkHandlers& handlers) {
  const ChunkSpec spec = some_spec(script, handlers.pool());
  const bool brings_values = spec.service != Service::kRead && spec.service != Service::kDrop;
  std::vector<Buffer> ranks(1 + script.below(2));
  for (Buffer& rank : ranks) {
    rank = script.garbled(buffer_of(script.repeated(brings_values ? spec.bytes() : 0)), kMaxBytes);
  }
  const Buffer encoded = handlers.on_host(spec, ranks);
  if (spec.ends_on_host()) return;
  std::vector<Buffer> hosts(1 + script.below(2));
  for (Buffer& host : hosts) host = script.garbled(encoded, kMaxBytes);
  const Buffer result = handlers.across_hosts(spec, hosts);
  if (spec.service != Service::kCompress) return;
  const size_t misalignment = script.below(2);
  Bytes output(misalignment + spec.bytes());
  handlers.compressor().decode(spec, script.garbled(result, kMaxBytes),
                               1 / static_cast<float>(spec.divisor), &output[misalignment]);
}

}  // namespace
}  // namespace bps::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bps::test::Script script(data, size);
  bps::Pool pool;
  bps::ChunkHandlers handlers(pool);
  for (int step = 0; step < bps::test::kMaxSteps && !script.is_over(); ++step) {
    try {
      bps::test::play_partition(script, handlers);
    } catch (const bps::Garbled&) {
      continue;
    }
  }
  return 0;
}

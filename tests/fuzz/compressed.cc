// Compressors and slots, under any recipes that pass their check. The slots last for a whole input,
// so one recipe meets the state that another has left or written.
#include "ps_core/coding/services.h"
#include "tests/fuzz/heap.h"
#include "transports/wire.h"

namespace bps::fuzz {
namespace {

// Enough for topk to take its sample. Larger partitions run the same code, only for longer.
constexpr size_t kMostElements = 17000;
constexpr size_t kMostBytes = size_t{16} << 10;
constexpr int kMostSteps = 6;

Buffer garbled(Script& script, const Buffer& good) {
  Bytes bytes = copy_of(good);
  script.garble(bytes, kMostBytes);
  return buffer_of(bytes);
}

Recipe some_recipe(Script& script, Pool& pool) {
  Recipe recipe;
  recipe.service = script.flag() ? static_cast<Service>(script.below(8)) : Service::kCompress;
  recipe.dtype = static_cast<DType>(script.below(kDTypes));
  recipe.elements = script.get<uint8_t>();
  recipe.learning_rate = script.below(3);
  recipe.loss_scale = script.below(3);
  recipe.slot = {0, 0, static_cast<Slot::Field>(script.below(4)), script.flag()};
  recipe.coding = {static_cast<Method>(script.below(5)),
                   script.one_of({1.0, 0.01, 0.5, 7.0, 127.0, 300.0}),
                   script.flag(),
                   script.flag(),
                   script.flag(),
                   script.below(2),
                   script.flag(),
                   script.one_of({0.0, 0.9})};
  recipe = Reader(garbled(script, Writer(recipe).finish(pool))).get<Recipe>();
  recipe.check();
  if (recipe.elements > kMostElements) recipe.elements = kMostElements;
  return recipe;
}

// From the ranks to the server and back, with a chance of harm on each hop.
void play_partition(Script& script, Services& services) {
  const Recipe recipe = some_recipe(script, services.pool());
  const bool brings_values = recipe.service != Service::kRead && recipe.service != Service::kDrop;
  std::vector<Buffer> ranks(1 + script.below(2));
  for (Buffer& rank : ranks) {
    rank = garbled(script, buffer_of(script.repeated(brings_values ? recipe.bytes() : 0)));
  }
  const Recipe onward = services.compressor().for_server(recipe);
  const Buffer parcel = services.on_host(recipe, ranks);
  if (recipe.ends_on_host()) return;
  std::vector<Buffer> hosts(1 + script.below(2));
  for (Buffer& host : hosts) host = garbled(script, parcel);
  const Buffer result = services.across_hosts(onward, hosts);
  if (recipe.service != Service::kCompress) return;
  const size_t misalignment = script.below(2);
  Bytes output(misalignment + recipe.bytes());
  services.compressor().decode(recipe, garbled(script, result),
                               1 / static_cast<float>(recipe.divisor), &output[misalignment]);
}

}  // namespace
}  // namespace bps::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bps::fuzz::Script script(data, size);
  bps::Pool pool;
  bps::Services services(pool);
  for (int step = 0; step < bps::fuzz::kMostSteps && !script.is_over(); ++step) {
    try {
      bps::fuzz::play_partition(script, services);
    } catch (const bps::Garbled&) {
      continue;
    }
  }
  return 0;
}

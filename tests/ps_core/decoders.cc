// What a server does with a peer's sparse and compressed chunks, under the sanitizers.
#include <gtest/gtest.h>

#include <functional>

#include "ps_core/coding/services.h"
#include "ps_core/coding/vectors.h"
#include "ps_core/coding/zero_runs.h"
#include "transports/van.h"

namespace bps {
namespace {

using Bytes = std::vector<std::byte>;
using Decoder = std::function<void(const Buffer&)>;

// On the heap and of just that size, so that a step past its end is noticed.
Buffer view_of(Bytes& bytes) { return {bytes.data(), bytes.size(), nullptr}; }
Bytes copy_of(const Buffer& buffer) { return {buffer.data(), buffer.data() + buffer.size()}; }

Bytes some_floats(size_t count, size_t every) {
  Bytes bytes(count * sizeof(float));
  for (size_t i = 0; i < count; i += every) {
    store(bytes.data() + i * sizeof(float), static_cast<float>(i) - 7);
  }
  return bytes;
}

// Each change of one byte is either refused or harmless, and a change of the length is refused.
void garble(const Bytes& good, const Decoder& decode) {
  Bytes bytes = good;
  decode(view_of(bytes));
  for (const size_t size : {good.size() - 1, good.size() + 1, size_t{1}}) {
    bytes = good;
    bytes.resize(size);
    bytes.shrink_to_fit();
    EXPECT_THROW(decode(view_of(bytes)), Garbled);
  }
  for (size_t i = 0; i < good.size(); ++i) {
    for (const int mask : {0x01, 0x10, 0xff}) {
      bytes = good;
      bytes[i] ^= static_cast<std::byte>(mask);
      try {
        decode(view_of(bytes));
      } catch (const Garbled&) {
        continue;
      }
    }
  }
}

Recipe recipe_of(Service service, size_t elements) {
  Recipe recipe;
  recipe.service = service;
  recipe.dtype = DType::kFloat32;
  recipe.elements = elements;
  return recipe;
}

TEST(Decoders, PackedChunks) {
  Pool pool;
  Bytes dense = some_floats(2003, 200);
  const Bytes good = copy_of(pack(view_of(dense), pool));
  ASSERT_FALSE(good.empty());
  Bytes unpacked;
  const auto unpack = [&](const Buffer& payload) {
    const Packed packed = Packed::read(payload);
    unpacked = Bytes(packed.present.dense_bytes, std::byte{1});
    packed.widen(Runs::all(unpacked.size()), unpacked.data());
  };
  garble(good, unpack);
  Bytes bytes = good;
  unpack(view_of(bytes));
  EXPECT_EQ(unpacked, dense);
  store(bytes.data() + 8, bps::Run{200, 1});
  EXPECT_THROW(unpack(view_of(bytes)), Garbled);
}

TEST(Decoders, CompressedPartitions) {
  Pool pool;
  Services services(pool);
  Bytes dense = some_floats(301, 1);
  for (const Method method :
       {Method::kNone, Method::kOneBit, Method::kTopK, Method::kRandomK, Method::kDithering}) {
    Recipe recipe = recipe_of(Service::kCompress, 301);
    recipe.coding.method = method;
    recipe.coding.k = 5;
    Bytes good = copy_of(services.on_host(recipe, {view_of(dense)}));
    const auto serve = [&](const Buffer& payload) { services.across_hosts(recipe, {payload}); };
    garble(good, serve);
    EXPECT_THROW(services.on_host(recipe, {view_of(dense).slice(0, 4)}), Garbled);
    if (method < Method::kTopK) continue;
    store(good.data() + 4, method == Method::kDithering ? ~0U : 301U);  // A level, or an index.
    EXPECT_THROW(serve(view_of(good)), Garbled);
  }
}

TEST(Decoders, Rows) {
  Pool pool;
  Services services(pool);
  Recipe recipe = recipe_of(Service::kMergeRows, 3);
  recipe.table_rows = 10;
  const Bytes values = some_floats(12, 1);
  Bytes good = copy_of(Rows({9, 2, 9, 4}, values.data(), 12).parcel(recipe, 0, 1, 1, 1, pool));
  const auto serve = [&](const Buffer& payload) { services.across_hosts(recipe, {payload}); };
  garble(good, serve);
  for (const int64_t last : {10, 4, -1}) {
    store(good.data() + 16, last);
    EXPECT_THROW(serve(view_of(good)), Garbled);
  }
}

TEST(Decoders, Recipes) {
  Pool pool;
  Services services(pool);
  const Recipe good = recipe_of(Service::kAdd, 8);
  good.check();
  garble(some_floats(8, 1), [&](const Buffer& payload) { services.across_hosts(good, {payload}); });
  const std::vector<std::function<void(Recipe&)>> faults{
      [](Recipe& recipe) { recipe.elements = kMaxPartitionBytes; },
      [](Recipe& recipe) { recipe.divisor = 0; },
      [](Recipe& recipe) { recipe.service = Service::kNone; },
      [](Recipe& recipe) { recipe.coding.method = Method::kTopK; },
      [](Recipe& recipe) { recipe = recipe_of(Service::kCompress, 0); },
  };
  for (const auto& fault : faults) {
    Recipe recipe = good;
    fault(recipe);
    EXPECT_THROW(recipe.check(), Garbled);
  }
}

}  // namespace
}  // namespace bps

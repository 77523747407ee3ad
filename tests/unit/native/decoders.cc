// The decoders of compressed chunks and of rows must refuse or survive a peer's bad bytes.
#include <gtest/gtest.h>

#include <functional>

#include "ps_core/coding/chunk_handlers.h"
#include "ps_core/coding/vectors.h"
#include "transports/van.h"

namespace bps {
namespace {

using Bytes = std::vector<std::byte>;
using Decoder = std::function<void(const Buffer&)>;

// The bytes are on the heap with no spare room, so the sanitizer notices an access past their end.
Buffer view_of(Bytes& bytes) { return {bytes.data(), bytes.size(), nullptr}; }
Bytes copy_of(const Buffer& buffer) { return {buffer.data(), buffer.data() + buffer.size()}; }

Bytes some_floats(size_t count, size_t every) {
  Bytes bytes(count * sizeof(float));
  for (size_t i = 0; i < count; i += every) {
    store(bytes.data() + i * sizeof(float), static_cast<float>(i) - 7);
  }
  return bytes;
}

// Checks that a wrong length is refused, and that a change of any byte is refused or harmless.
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

ChunkSpec spec_of(Service service, size_t elements) {
  ChunkSpec spec;
  spec.service = service;
  spec.dtype = DType::kFloat32;
  spec.elements = elements;
  return spec;
}

TEST(Decoders, CompressedPartitions) {
  Pool pool;
  ChunkHandlers handlers(pool);
  Bytes dense = some_floats(301, 1);
  for (size_t number = 0; number < kMethodNames.size(); ++number) {
    SCOPED_TRACE(kMethodNames[number]);
    const auto method = static_cast<Method>(number);
    ChunkSpec spec = spec_of(Service::kCompress, 301);
    spec.coding.method = method;
    spec.coding.k = 5;
    Bytes good = copy_of(handlers.on_host(spec, {view_of(dense)}));
    const auto serve = [&](const Buffer& payload) { handlers.across_hosts(spec, {payload}); };
    garble(good, serve);
    EXPECT_THROW(handlers.on_host(spec, {view_of(dense).slice(0, 4)}), Garbled);
    if (!spec.coding.selects() && method != Method::kDithering) continue;
    store(good.data() + 4, method == Method::kDithering ? ~0U : 301U);  // A level, or an index.
    EXPECT_THROW(serve(view_of(good)), Garbled);
  }
}

TEST(Decoders, Rows) {
  Pool pool;
  ChunkHandlers handlers(pool);
  ChunkSpec spec = spec_of(Service::kMergeRows, 3);
  spec.table_rows = 10;
  const Bytes values = some_floats(12, 1);
  Bytes good = copy_of(Rows({9, 2, 9, 4}, values.data(), 12).encoded(spec, 0, 1, 1, 1, pool));
  const auto serve = [&](const Buffer& payload) { handlers.across_hosts(spec, {payload}); };
  garble(good, serve);
  for (const int64_t last : {10, 4, -1}) {
    store(good.data() + 16, last);
    EXPECT_THROW(serve(view_of(good)), Garbled);
  }
}

TEST(Decoders, ChunkSpecs) {
  Pool pool;
  ChunkHandlers handlers(pool);
  const ChunkSpec good = spec_of(Service::kWrite, 8);
  good.check();
  garble(some_floats(8, 1), [&](const Buffer& payload) { handlers.across_hosts(good, {payload}); });
  const std::vector<std::function<void(ChunkSpec&)>> faults{
      [](ChunkSpec& spec) { spec.elements = kMaxPartitionBytes; },
      [](ChunkSpec& spec) { spec.divisor = 0; },
      [](ChunkSpec& spec) { spec.service = Service::kNone; },
      [](ChunkSpec& spec) { spec.coding.method = Method::kTopK; },
      [](ChunkSpec& spec) { spec = spec_of(Service::kCompress, 0); },
  };
  for (const auto& fault : faults) {
    ChunkSpec spec = good;
    fault(spec);
    EXPECT_THROW(spec.check(), Garbled);
  }
}

}  // namespace
}  // namespace bps

// Packed chunks: the plane code and the runs of zeros give back every bit, and refuse bad bytes.
#include <gtest/gtest.h>

#include <random>

#include "ps_core/coding/vectors.h"
#include "ps_core/packing/packed_chunk.h"
#include "ps_core/packing/plane_code.h"
#include "tests/support/native/bytes.h"
#include "transports/van.h"

namespace bps::test {
namespace {

constexpr std::array kCodedTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// The sum of `terms` normally distributed floats, each cut to its highest `bits` bits.
Bytes gradient(size_t count, unsigned bits = 32, unsigned terms = 1) {
  std::mt19937 random(bits + terms);
  std::normal_distribution<float> normal(0, 1e-3F);
  Bytes bytes(count * sizeof(float));
  for (size_t i = 0; i < count; ++i) {
    float total = 0;
    for (unsigned term = 0; term < terms; ++term) {
      const float value = normal(random);
      const uint32_t cut = load<uint32_t>(&value) >> (32 - bits) << (32 - bits);
      total += load<float>(&cut);
    }
    store(bytes.data() + i * sizeof(float), total);
  }
  return bytes;
}

// Bytes of which each is half as common as the one before it, times `spread`.
Bytes skewed(size_t size, double spread) {
  std::mt19937 random(size);
  std::geometric_distribution<unsigned> rank(0.5 / spread);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(rank(random) * 37);
  return bytes;
}

double coded_share(const Bytes& floats, DType dtype = DType::kFloat32) {
  Pool pool;
  const Buffer packed = pack_coded(Lines::all_of(buffer_of(floats)), dtype, 1, pool);
  if (packed.empty()) return 1;
  EXPECT_EQ(copy_of(unpack(packed, dtype, pool).values), floats);
  return static_cast<double>(packed.size()) / static_cast<double>(floats.size());
}

TEST(PlaneCode, EveryKernelWritesTheSameCodeAndGetsAllBitsBack) {
  Pool pool;
  for (const DType dtype : kCodedTypes) {
    for (const size_t count : {1U, 63U, 64U, 65U, 1000U, 16385U}) {
      for (const double spread : {0.502, 1.0, 4.0, 200.0}) {
        const Bytes floats = skewed(count * size_of(dtype), spread);
        std::optional<Bytes> first;
        for (const PlaneKernel& kernel : plane_kernels()) {
          SCOPED_TRACE(testing::Message() << kernel.name << " " << count << " " << spread);
          const PlaneCode code(dtype, pool, kernel);
          const Buffer room = exact_buffer(2 * floats.size() + 16);
          const Bytes written =
              copy_of(room.slice(0, code.encode(buffer_of(floats), room).value_or(0)));
          EXPECT_EQ(written, first.value_or(written));
          first = written;
          const Buffer decoded = exact_buffer(floats.size());
          code.decode(buffer_of(written), decoded);
          EXPECT_EQ(copy_of(decoded), floats);
        }
      }
    }
  }
}

TEST(PlaneCode, KeepsNanPayloadsDenormalsAndNegativeZero) {
  Bytes floats = gradient(4096);
  size_t at = 0;
  for (const uint32_t bits : {0x7fc12345U, 0xff800001U, 0x7f800000U, 1U, 0x807fffffU, 1U << 31}) {
    store(floats.data() + (at += 400), bits);
  }
  EXPECT_LT(coded_share(floats), 0.9);
}

// The entropies are 0.83, 0.33 and 0.52.
TEST(PlaneCode, ComesCloseToTheEntropyOfGradients) {
  EXPECT_LT(coded_share(gradient(8192)), 0.85);
  EXPECT_LT(coded_share(gradient(8192, 16)), 0.35);
  EXPECT_LT(coded_share(gradient(8192, 16, 4)), 0.57);
  EXPECT_LT(coded_share(gradient(8192, 19)), 0.45);  // As under float16 autocast.
}

TEST(Packing, LeavesAloneWhatItCannotShrink) {
  for (const DType dtype : kCodedTypes) EXPECT_EQ(coded_share(skewed(9000, 1e6), dtype), 1);
  EXPECT_EQ(coded_share(gradient(4096), DType::kInt32), 1);
  Pool pool;
  EXPECT_TRUE(pack_lines(Lines::without_zeros(buffer_of(gradient(4096)), pool), pool).empty());
}

TEST(Packing, TheReceiverDividesASum) {
  Pool pool;
  const Bytes sum = gradient(1000, 16, 3);
  const Buffer packed = pack_coded(Lines::all_of(buffer_of(sum)), DType::kFloat32, 3, pool);
  const Buffer output = exact_buffer(sum.size());
  EXPECT_EQ(unpack(packed, DType::kFloat32, pool, output).values.data(), output.data());
  for (size_t at = 0; at < sum.size(); at += sizeof(float)) {
    ASSERT_EQ(load<float>(output.data() + at), load<float>(sum.data() + at) / 3);
  }
  EXPECT_THROW(unpack(packed, DType::kBFloat16, pool), Garbled);
}

TEST(Packing, AWrongLengthIsRefusedAndNoChangedByteDoesHarm) {
  Pool pool;
  Bytes dense = gradient(803, 16, 2);
  std::fill(dense.begin() + 500, dense.begin() + 2200, std::byte{0});
  const Lines lines = Lines::without_zeros(buffer_of(dense), pool);
  const auto read = [&](const Bytes& packed) {
    return copy_of(unpack(buffer_of(packed), DType::kFloat32, pool).dense(pool));
  };
  for (const Buffer& packed :
       {pack_lines(lines, pool), pack_coded(lines, DType::kFloat32, 1, pool)}) {
    const Bytes good = copy_of(packed);
    EXPECT_EQ(read(good), dense);
    for (const size_t size : {size_t{1}, good.size() / 2, good.size() - 1, good.size() + 1}) {
      Bytes bytes = good;
      bytes.resize(size);
      EXPECT_THROW(read(bytes), Garbled);
    }
    size_t refused = 0;
    for (size_t i = 0; i < good.size(); ++i) {
      Bytes bytes = good;
      bytes[i] ^= static_cast<std::byte>(1 << i % 8);
      try {
        read(bytes);
      } catch (const Garbled&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 10U);
  }
}

TEST(PlaneCode, RefusesPlanesThatNestWithoutEnd) {
  Pool pool;
  const Bytes one_bit_codes(100'000, std::byte{1});
  EXPECT_THROW(PlaneCode(DType::kFloat32, pool).decode(buffer_of(one_bit_codes), exact_buffer(64)),
               Garbled);
}

}  // namespace
}  // namespace bps::test

// What is done to a chunk that is not simply summed. It travels ahead of the chunk, so that the
// endpoints on the way need know nothing of the operation.
#pragma once

#include <string>
#include <tuple>

#include "ps_core/kernels/dtype.h"

namespace bps {

// The limits on what a recipe may make an endpoint allocate.
constexpr size_t kMaxPartitionBytes = size_t{64} << 20;
constexpr size_t kMaxParcel = size_t{512} << 20;

enum class Method : uint8_t { kNone, kOneBit, kTopK, kRandomK, kDithering };

// The lossy settings of a sum. All ranks must agree on them.
struct Coding {
  Method method = Method::kNone;
  double k = 0;
  bool scaling = false;
  bool natural = false;  // Dithering's levels are powers of two,
  bool l2 = false;       // and this is its norm.
  uint64_t seed = 0;     // 0 leaves it to chance.
  bool feedback = false;
  double momentum = 0;
  double threshold = 0;  // Blocks with no magnitude above it count as zero.
  uint64_t partition_bytes = 0;
  uint64_t least_bytes = 0;  // Smaller tensors keep their values.
  uint32_t serial = 0;       // Tells apart the states of compressors that use the same names.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.method, self.k, self.scaling, self.natural, self.l2, self.seed,
                    self.feedback, self.momentum, self.threshold, self.partition_bytes,
                    self.least_bytes, self.serial);
  }
  bool operator==(const Coding& other) const { return fields(*this) == fields(other); }

  bool selects() const { return method == Method::kTopK || method == Method::kRandomK; }
  std::string problem() const;  // Empty if it makes sense.
  std::string text() const;
};

enum class Service : uint8_t {
  kNone,
  kCompress,
  kMergeRows,
  // These are between one rank and a slot, and wait for no other rank.
  kRead,
  kWrite,
  kSeed,  // Writes only if the slot is empty. This and the next return what it then holds.
  kAdd,
  kDrop,
};

constexpr bool is_access(Service service) { return service >= Service::kRead; }

// Something that an endpoint keeps for one partition of one tensor.
struct Slot {
  enum Field : uint8_t { kWeights, kError, kMomentum, kProgress };

  uint64_t tensor = 0;
  uint32_t partition = 0;
  Field field = kWeights;
  bool on_host = false;  // Else it is on the partition's server.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.tensor, self.partition, self.field, self.on_host);
  }
  bool operator<(const Slot& other) const { return fields(*this) < fields(other); }
};

// xorshift128+, as BytePS has it.
struct Random {
  uint64_t a = 0;
  uint64_t b = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.a, self.b);
  }
  bool is_unseeded() const { return (a | b) == 0; }

  uint64_t next() {
    uint64_t mixed = a ^ a << 23;
    a = b;
    mixed ^= mixed >> 17;
    b = mixed ^ a ^ a >> 26;
    return a + b;
  }
};

struct Recipe {
  Service service = Service::kNone;
  DType dtype = DType::kUInt8;
  uint64_t elements = 0;  // Of the partition, or of a row.
  uint64_t table_rows = 0;
  uint32_t divisor = 1;
  double learning_rate = 0;  // 0 if it is unknown.
  double loss_scale = 0;     // The same.
  uint64_t occasion = 0;     // The same for all who take part, and new for each sum.
  Coding coding;
  Slot slot;
  Random stream;  // The host's, for a server that has taken over the slot and must draw alike.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.service, self.dtype, self.elements, self.table_rows, self.divisor,
                    self.learning_rate, self.loss_scale, self.occasion, self.coding, self.slot,
                    self.stream);
  }

  size_t bytes() const { return elements * size_of(dtype); }
  bool has_slot() const { return service != Service::kMergeRows; }
  bool ends_on_host() const { return is_access(service) && slot.on_host; }
  void check() const;  // Throws Garbled.
};

}  // namespace bps

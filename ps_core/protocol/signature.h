// An operation's signature: its kind, reduction, type and shape. All ranks must agree on these.
//
// These are plain values, which belong to no thread.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ps_core/coding/chunk_spec.h"
#include "ps_core/kernels/dtype.h"

namespace bps {

enum class Kind : uint8_t {
  // Collectives, in which every rank of a group takes part.
  kAllReduce,
  kReduceScatter,
  kRows,  // An allreduce of some rows of a table, which are given with their ids.
  kBroadcast,
  kAllGather,
  kAllToAll,
  kJoin,
  // A rank's wait for a write to a table, or for a lookup. These only show in reports.
  kPut,
  kGet,
  // Between one rank and the slots of a tensor. See coding/slots.h.
  kAccess
};

constexpr bool is_collective(Kind kind) { return kind <= Kind::kJoin; }
constexpr bool reduces(Kind kind) { return kind <= Kind::kRows; }
// In a ragged operation the ranks may have different numbers of rows. So the size of the result is
// known only once the ranks' requests are matched.
constexpr bool is_ragged(Kind kind) { return kind == Kind::kAllGather || kind == Kind::kAllToAll; }

// How the ranks' pieces of a chunk are combined. In a copy, only one rank's piece has bytes.
enum class Op : uint8_t { kSum, kAverage, kMin, kMax, kProduct, kCopy, kAnd, kOr, kXor };

constexpr size_t kOps = 9;

constexpr bool is_known(Op op) { return static_cast<size_t>(op) < kOps; }
constexpr bool is_bitwise(Op op) { return op >= Op::kAnd; }

// The type of a tensor's elements, numbered as in DLPack. A copy takes any type. A reduction takes
// only the types that have a DType.
struct ElementType {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
  uint8_t code = kUInt;
  uint8_t bits = 8;

  std::optional<DType> dtype() const;
  std::string name() const;
};

struct Signature {
  static constexpr int64_t kAnyRows = -1;  // shape[0] of a ragged operation.

  Kind kind = Kind::kAllReduce;
  Op op = Op::kSum;
  ElementType type;
  int32_t root = 0;             // The rank that a broadcast comes from.
  std::vector<int64_t> shape;   // For Kind::kRows, the shape of the whole table.
  std::vector<int64_t> splits;  // Each rank's rows in a reduce-scatter. Empty for an even split.
  std::optional<Coding> coding;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.op, self.type.code, self.type.bits, self.root, self.shape,
                    self.splits, self.coding);
  }
  bool operator==(const Signature& other) const { return fields(*this) == fields(other); }

  DType dtype() const { return type.dtype().value_or(DType::kUInt8); }
  size_t row_bytes() const;
  size_t bytes() const;  // Meaningless for a ragged operation.
  // The rows that a reduce-scatter gives to the rank at `index` in its group. If an even split has
  // a remainder, the first ranks get one more row each.
  int64_t rows_for(size_t index, size_t group_size) const;
};

// The number of rows that one rank has for another rank, or for all, in a ragged operation.
struct Block {
  static constexpr int32_t kEverybody = -1;

  int32_t from = 0;
  int32_t to = kEverybody;
  uint64_t rows = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.from, self.to, self.rows);
  }
};

// A signature, and the ranks that submitted it. Several variants for one name are a mismatch.
struct SignatureVariant {
  Signature signature;
  int32_t first_rank = 0;  // The lowest of those ranks.
  uint32_t ranks = 1;      // How many they are.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.signature, self.first_rank, self.ranks);
  }
};

// Writes numbers as Python writes a tuple, such as "(3,)".
std::string tuple_text(const std::vector<int64_t>& numbers);
// Adds the ranks of `added` to the variant with the same signature, or appends a new variant.
void merge(std::vector<SignatureVariant>& variants, const SignatureVariant& added);
// The message for the user. It names only the aspects in which the variants differ.
std::string describe_mismatch(const std::string& name, std::vector<SignatureVariant> variants);

}  // namespace bps

// What all ranks must agree on about one operation.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ps_core/coding/recipe.h"
#include "ps_core/kernels/dtype.h"

namespace bps {

// A put or a get is between one rank and one server, and an access between one rank and the slots
// of a tensor. The others take every rank of a group.
enum class Kind : uint8_t {
  kAllReduce,
  kReduceScatter,
  kRows,
  kBroadcast,
  kAllGather,
  kAllToAll,
  kJoin,
  kPut,
  kGet,
  kAccess
};

constexpr bool is_collective(Kind kind) { return kind <= Kind::kJoin; }
constexpr bool reduces(Kind kind) { return kind <= Kind::kRows; }
constexpr bool is_for_store(Kind kind) { return kind == Kind::kPut || kind == Kind::kGet; }
// Ranks may differ in their number of rows, so only the match tells the result's size.
constexpr bool is_ragged(Kind kind) { return kind == Kind::kAllGather || kind == Kind::kAllToAll; }

// How the pieces of a chunk become one. In a copy, only one rank has any.
enum class Op : uint8_t { kSum, kAverage, kMin, kMax, kProduct, kCopy };

// Numbered as in DLPack. A copy takes any type; a sum takes those that have a DType.
struct ElementType {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
  uint8_t code = kUInt;
  uint8_t bits = 8;

  std::optional<DType> dtype() const;
  std::string name() const;
};

struct Signature {
  static constexpr int64_t kAnyRows = -1;  // The first length, where the kind is ragged.

  Kind kind = Kind::kAllReduce;
  Op op = Op::kSum;
  ElementType type;
  int32_t root = 0;
  std::vector<int64_t> shape;   // For rows, that of the table.
  std::vector<int64_t> splits;  // The rows that a reduce-scatter gives each member, if not even.
  std::optional<Coding> coding;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.op, self.type.code, self.type.bits, self.root, self.shape,
                    self.splits, self.coding);
  }
  bool operator==(const Signature& other) const { return fields(*this) == fields(other); }

  DType dtype() const { return type.dtype().value_or(DType::kUInt8); }
  size_t row_bytes() const;
  size_t bytes() const;  // Unless it is ragged.
  // In a reduce-scatter. Of an even split, the first members get the spare rows.
  int64_t rows_for(size_t member, size_t members) const;
};

// Rows that one rank has for another, in a ragged operation.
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

// A signature, and who has it.
struct Opinion {
  Signature signature;
  int32_t first_rank = 0;
  uint32_t ranks = 1;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.signature, self.first_rank, self.ranks);
  }
};

std::string tuple_text(const std::vector<int64_t>& numbers);
void merge(std::vector<Opinion>& opinions, const Opinion& added);
std::string describe_mismatch(const std::string& name, std::vector<Opinion> opinions);

}  // namespace bps

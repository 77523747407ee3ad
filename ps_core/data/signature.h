// What all ranks must agree on about one operation.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ps_core/kernels/dtype.h"

namespace bps {

// A put or a get is between one rank and one server. The others take every rank.
enum class Kind : uint8_t { kSum, kAverage, kBroadcast, kPut, kGet };

constexpr bool is_collective(Kind kind) { return kind <= Kind::kBroadcast; }

// Numbered as in DLPack. A broadcast takes any type; a sum takes those that have a DType.
struct ElementType {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
  uint8_t code = kUInt;
  uint8_t bits = 8;

  std::optional<DType> dtype() const;
  std::string name() const;
};

struct Signature {
  Kind kind = Kind::kSum;
  ElementType type;
  int32_t root = 0;
  std::vector<int64_t> shape;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.kind, self.type.code, self.type.bits, self.root, self.shape);
  }
  bool operator==(const Signature& other) const { return fields(*this) == fields(other); }

  size_t bytes() const;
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

void merge(std::vector<Opinion>& opinions, const Opinion& added);
std::string describe_mismatch(const std::string& name, std::vector<Opinion> opinions);

}  // namespace bps

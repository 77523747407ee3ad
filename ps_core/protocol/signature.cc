#include "ps_core/protocol/signature.h"

#include <algorithm>
#include <array>

#include "ps_core/text.h"

namespace bps {
namespace {

constexpr size_t kMaxNumbersInVariants = 8192;

// About how many numbers a variant takes in a message.
size_t numbers_in(const SignatureVariant& variant) {
  constexpr size_t kOtherFields = 16;
  return kOtherFields + variant.signature.shape.size() + variant.signature.splits.size();
}

std::string operation_of(const Signature& signature) {
  constexpr std::array<const char*, kOps> kNames{"a sum",         "an average",   "a minimum",
                                                 "a maximum",     "a product",    "a copy",
                                                 "a bitwise and", "a bitwise or", "a bitwise xor"};
  std::string op = kNames.at(static_cast<size_t>(signature.op));
  switch (signature.kind) {
    case Kind::kReduceScatter:
      return "a reducescatter of " + op +
             (signature.splits.empty() ? "" : " into " + tuple_text(signature.splits) + " rows");
    case Kind::kRows:
      return op + " of rows";
    case Kind::kBroadcast:
      return "a broadcast from rank " + std::to_string(signature.root);
    case Kind::kAllGather:
      return "an allgather";
    case Kind::kAllToAll:
      return "an alltoall";
    case Kind::kJoin:
      return "a join";
    default:
      return op;
  }
}

std::string type_of(const Signature& signature) { return signature.type.name(); }
std::string shape_of(const Signature& signature) { return tuple_text(signature.shape); }
std::string coding_of(const Signature& signature) {
  return signature.coding ? signature.coding->text() : "no compressor";
}

}  // namespace

std::string tuple_text(const std::vector<int64_t>& numbers) {
  std::string text;
  for (const int64_t number : numbers) {
    text += text.empty() ? "" : ", ";
    text += number == Signature::kAnyRows ? "any" : std::to_string(number);
  }
  return "(" + text + (numbers.size() == 1 ? ",)" : ")");
}

std::optional<DType> ElementType::dtype() const {
  if (code == kFloat && bits == 16) return DType::kFloat16;
  if (code == kBFloat && bits == 16) return DType::kBFloat16;
  if (code == kFloat && bits == 32) return DType::kFloat32;
  if (code == kFloat && bits == 64) return DType::kFloat64;
  if (code == kInt && bits == 8) return DType::kInt8;
  if (code == kUInt && bits == 8) return DType::kUInt8;
  if (code == kInt && bits == 16) return DType::kInt16;
  if (code == kInt && bits == 32) return DType::kInt32;
  if (code == kInt && bits == 64) return DType::kInt64;
  return std::nullopt;
}

std::string ElementType::name() const {
  switch (code) {
    case kInt:
      return "int" + std::to_string(bits);
    case kUInt:
      return "uint" + std::to_string(bits);
    case kFloat:
      return "float" + std::to_string(bits);
    case kBFloat:
      return "bfloat" + std::to_string(bits);
    case kComplex:
      return "complex" + std::to_string(bits);
    case kBool:
      return "bool";
    default:
      return "DLPack type " + std::to_string(code) + " of " + std::to_string(bits) + " bits";
  }
}

size_t Signature::row_bytes() const {
  size_t total = type.bits / 8U;
  for (size_t i = 1; i < shape.size(); ++i) total *= static_cast<size_t>(shape[i]);
  return total;
}

size_t Signature::bytes() const {
  return row_bytes() * (shape.empty() ? 1 : static_cast<size_t>(shape[0]));
}

int64_t Signature::rows_for(size_t index, size_t group_size) const {
  if (!splits.empty()) return splits[index];
  const auto rows = static_cast<size_t>(shape[0]);
  return static_cast<int64_t>(rows / group_size + (index < rows % group_size ? 1 : 0));
}

void merge(std::vector<SignatureVariant>& variants, const SignatureVariant& added) {
  for (SignatureVariant& variant : variants) {
    if (variant.signature == added.signature) {
      variant.first_rank = std::min(variant.first_rank, added.first_rank);
      variant.ranks += added.ranks;
      return;
    }
  }
  // The variants must fit in one message. Two are enough to show a mismatch, so more may be
  // dropped.
  size_t numbers = numbers_in(added);
  for (const SignatureVariant& variant : variants) numbers += numbers_in(variant);
  if (variants.size() < 2 || numbers <= kMaxNumbersInVariants) variants.push_back(added);
}

std::string describe_mismatch(const std::string& name, std::vector<SignatureVariant> variants) {
  std::sort(variants.begin(), variants.end(),
            [](const SignatureVariant& a, const SignatureVariant& b) {
              return a.first_rank < b.first_rank;
            });
  struct Aspect {
    const char* name;
    std::string (*describe)(const Signature&);
  };
  std::string aspects;
  std::vector<std::string> clauses(variants.size());
  for (const Aspect& aspect : std::array<Aspect, 4>{{{"operation", operation_of},
                                                     {"type", type_of},
                                                     {"shape", shape_of},
                                                     {"compression", coding_of}}}) {
    const auto same = [&](const SignatureVariant& variant) {
      return aspect.describe(variant.signature) == aspect.describe(variants[0].signature);
    };
    if (std::all_of(variants.begin(), variants.end(), same)) continue;
    aspects += (aspects.empty() ? "" : " and ") + std::string(aspect.name);
    for (size_t i = 0; i < clauses.size(); ++i) {
      clauses[i] += " " + aspect.describe(variants[i].signature);
    }
  }
  for (size_t i = 0; i < clauses.size(); ++i) {
    const uint32_t others = variants[i].ranks - 1;
    clauses[i] = "rank " + std::to_string(variants[i].first_rank) +
                 (others == 0 ? " has" : " and " + std::to_string(others) + " more have") +
                 clauses[i];
  }
  return "Ranks disagree on the " + aspects + " of " + quoted(name) + ": " + listed(clauses) + ".";
}

}  // namespace bps

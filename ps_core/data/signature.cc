#include "ps_core/data/signature.h"

#include <algorithm>
#include <array>

#include "ps_core/text.h"

namespace bps {
namespace {

constexpr size_t kMostNumbersInOpinions = 8192;

size_t weight_of(const Opinion& opinion) {
  constexpr size_t kOtherFields = 16;
  return kOtherFields + opinion.signature.shape.size() + opinion.signature.splits.size();
}

std::string operation_of(const Signature& signature) {
  constexpr std::array kOps{"a sum", "an average", "a minimum", "a maximum", "a product", "a copy"};
  std::string op = kOps.at(static_cast<size_t>(signature.op));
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

int64_t Signature::rows_for(size_t member, size_t members) const {
  if (!splits.empty()) return splits[member];
  const auto rows = static_cast<size_t>(shape[0]);
  return static_cast<int64_t>(rows / members + (member < rows % members ? 1 : 0));
}

void merge(std::vector<Opinion>& opinions, const Opinion& added) {
  for (Opinion& opinion : opinions) {
    if (opinion.signature == added.signature) {
      opinion.first_rank = std::min(opinion.first_rank, added.first_rank);
      opinion.ranks += added.ranks;
      return;
    }
  }
  // All must fit in one message, and two are enough to show a mismatch.
  size_t numbers = weight_of(added);
  for (const Opinion& opinion : opinions) numbers += weight_of(opinion);
  if (opinions.size() < 2 || numbers <= kMostNumbersInOpinions) opinions.push_back(added);
}

std::string describe_mismatch(const std::string& name, std::vector<Opinion> opinions) {
  std::sort(opinions.begin(), opinions.end(),
            [](const Opinion& a, const Opinion& b) { return a.first_rank < b.first_rank; });
  using Aspect = std::pair<const char*, std::string (*)(const Signature&)>;
  std::string aspects;
  std::vector<std::string> sides(opinions.size());
  for (const Aspect& aspect : std::array<Aspect, 4>{{{"operation", operation_of},
                                                     {"type", type_of},
                                                     {"shape", shape_of},
                                                     {"compression", coding_of}}}) {
    const auto same = [&](const Opinion& opinion) {
      return aspect.second(opinion.signature) == aspect.second(opinions[0].signature);
    };
    if (std::all_of(opinions.begin(), opinions.end(), same)) continue;
    aspects += (aspects.empty() ? "" : " and ") + std::string(aspect.first);
    for (size_t i = 0; i < sides.size(); ++i)
      sides[i] += " " + aspect.second(opinions[i].signature);
  }
  for (size_t i = 0; i < sides.size(); ++i) {
    const uint32_t others = opinions[i].ranks - 1;
    sides[i] = "rank " + std::to_string(opinions[i].first_rank) +
               (others == 0 ? " has" : " and " + std::to_string(others) + " more have") + sides[i];
  }
  return "Ranks disagree on the " + aspects + " of " + quoted(name) + ": " + listed(sides) + ".";
}

}  // namespace bps

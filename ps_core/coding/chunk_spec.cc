#include "ps_core/coding/chunk_spec.h"

#include <array>
#include <cmath>
#include <sstream>

#include "transports/van.h"

namespace bps {
namespace {

constexpr double kMaxLinearLevels = 32767;
constexpr double kMaxNaturalLevels = 127;  // The lowest level, 2^-126, is still a normal float.

std::string number_text(double number) {
  std::ostringstream text;
  text.precision(15);
  text << number;
  return text.str();
}

std::string problem_with_k(const Coding& coding) {
  const double k = coding.k;
  const bool is_whole = k >= 1 && k <= kMaxPartitionBytes && k == std::floor(k);
  const double max_levels = coding.natural ? kMaxNaturalLevels : kMaxLinearLevels;
  const std::string start = "k is " + number_text(k) + ", but must be ";
  if (coding.method == Method::kDithering && !(is_whole && k <= max_levels)) {
    return start + "a whole number of levels from 1 to " + number_text(max_levels) + ".";
  }
  if (coding.selects() && !is_whole && !(k > 0 && k < 1)) {
    return start + "a fraction between 0 and 1, or a whole number of a partition's elements.";
  }
  return "";
}

}  // namespace

std::string Coding::problem() const {
  if (static_cast<size_t>(method) >= kMethodNames.size()) return "The compressor is unknown.";
  if (!(momentum >= 0 && momentum < 1)) {
    return "momentum is " + number_text(momentum) + ", but must be at least 0 and below 1.";
  }
  if (!(threshold >= 0 && std::isfinite(threshold))) {
    return "threshold is " + number_text(threshold) + ", but must be finite and at least 0.";
  }
  return problem_with_k(*this);
}

std::string Coding::text() const {
  if (method == Method::kNone) return "threshold=" + number_text(threshold);
  const std::array<std::pair<bool, std::string>, 8> options{{
      {k != 0, "k=" + number_text(k)},
      {scaling, "scaling"},
      {natural, "natural"},
      {l2, "l2"},
      {seed != 0, "seed=" + std::to_string(seed)},
      {feedback, "ef"},
      {momentum != 0, "momentum=" + number_text(momentum)},
      {serial != 0, "compressor number " + std::to_string(serial)},
  }};
  std::string listed;
  for (const auto& [is_set, option] : options) listed += is_set ? option + ", " : "";
  return kMethodNames.at(static_cast<size_t>(method) % kMethodNames.size()) + ("(" + listed) +
         "BYTEPS_PARTITION_BYTES=" + std::to_string(partition_bytes) +
         ", BYTEPS_MIN_COMPRESS_BYTES=" + std::to_string(least_bytes) + ")";
}

void ChunkSpec::check() const {
  if (service == Service::kNone || service > Service::kDrop ||
      static_cast<size_t>(dtype) >= kDTypes || elements > kMaxPartitionBytes / size_of(dtype) ||
      divisor == 0 || slot.field > Slot::kProgress || !std::isfinite(learning_rate) ||
      !coding.problem().empty() ||
      (service == Service::kCompress && (is_integer(dtype) || elements == 0))) {
    throw Garbled();
  }
}

}  // namespace bps

// A rank's word that it has waited long for others to submit a tensor.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace bps {

enum class Concern : uint8_t {
  kNone,  // With this and the next two, the job ends if a rank that is missing has finished.
  kWarning,
  kFatal,
  kCrossing,  // The waiting ranks would rather go on than wait for one that is held up elsewhere.
};

struct Stall {
  uint64_t group = 0;
  std::vector<int32_t> ranks;  // Empty for the whole job.
  std::string tensor;
  double waited = 0;
  Concern concern = Concern::kNone;
  double patience = 0;  // It is no stall while some rank has submitted anything so recently.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.group, self.ranks, self.tensor, self.waited, self.concern, self.patience);
  }
};

}  // namespace bps

// Finds out who keeps the others waiting for a tensor, from one reply of each rank.
#pragma once

#include <map>
#include <optional>

#include "ps_core/member.h"

namespace bps {

class StallInquiry {
 public:
  StallInquiry(std::string tensor, double waited, size_t ranks)
      : tensor_(std::move(tensor)), waited_(waited), ranks_(ranks) {}

  void record(const Member& member, bool submitted, const std::string& last_submitted);
  bool complete() const { return replies_ == ranks_; }
  std::optional<std::string> report() const;  // Nothing if the stall ended meanwhile.

 private:
  std::string tensor_;
  double waited_;
  size_t ranks_;
  size_t replies_ = 0;
  std::map<int32_t, std::string> missing_;
};

}  // namespace bps

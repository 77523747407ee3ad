// Finds out who keeps the others waiting for a tensor, from one reply of each rank.
#pragma once

#include <map>

#include "ps_core/member.h"

namespace bps {

struct StallReply {
  bool submitted = false;
  bool matched = false;  // The stall has ended meanwhile.
  std::string last_submitted;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.submitted, self.matched, self.last_submitted);
  }
};

class StallInquiry {
 public:
  StallInquiry(std::string tensor, double waited, size_t ranks)
      : tensor_(std::move(tensor)), waited_(waited), ranks_(ranks) {}

  void record(const Member& member, bool finished, const StallReply& reply);
  bool complete() const { return replies_ == ranks_; }
  bool still_stalled() const { return !matched_ && !missing_.empty() && !waiting_rank_.empty(); }
  bool hopeless() const { return !finished_rank_.empty(); }
  std::string report() const;

 private:
  std::string tensor_;
  double waited_;
  size_t ranks_;
  size_t replies_ = 0;
  bool matched_ = false;
  std::map<int32_t, std::string> missing_;
  std::string waiting_rank_;
  std::string finished_rank_;  // One that never submitted the tensor.
};

}  // namespace bps

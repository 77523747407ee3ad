// Finds out who keeps the others waiting for a tensor, from one testimony of each rank.
#pragma once

#include <map>

#include "ps_core/control/stall.h"
#include "ps_core/data/ledger.h"
#include "ps_core/member.h"

namespace bps {

class StallInquiry {
 public:
  // An answer takes at most `timeout` seconds to arrive.
  StallInquiry(Stall stall, size_t ranks, double timeout);

  const Stall& stall() const { return stall_; }
  bool concerns(const Member& member) const;
  void record(const Member& member, bool finished, const Testimony& testimony);
  bool complete() const { return replies_ == ranks_; }

  bool still_stalled() const { return !matched_ && !missing_.empty() && !waiting_rank_.empty(); }
  bool hopeless() const;
  bool crossed() const { return blocked_ || hopeless(); }
  bool others_at_work() const { return at_work_; }
  std::string report() const;

 private:
  Stall stall_;
  size_t ranks_;
  double timeout_;
  size_t replies_ = 0;
  bool matched_ = false;
  bool blocked_ = false;
  bool at_work_ = false;
  std::map<int32_t, std::string> missing_;
  std::string waiting_rank_;
  uint64_t calls_of_waiting_ = 0;
  std::string finished_rank_;  // Of those that do not have the tensor, the one with fewest calls.
  uint64_t calls_of_finished_ = 0;
};

}  // namespace bps

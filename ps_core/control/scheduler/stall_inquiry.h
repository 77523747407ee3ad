// Finds out which ranks keep the others waiting for a tensor, from one OperationStatus of each rank
// in the tensor's group. The scheduler's thread owns it.
#pragma once

#include <map>

#include "ps_core/control/stall.h"
#include "ps_core/member.h"
#include "ps_core/ops/operation_table.h"

namespace bps {

class StallInquiry {
 public:
  // `ranks` is the job's size. An operation's result takes at most `timeout` seconds to reach a
  // rank.
  StallInquiry(Stall stall, size_t ranks, double timeout);

  const Stall& stall() const { return stall_; }
  bool involves(const Member& member) const;
  // `finished_at` is when this rank finished or suspended, if it has.
  void record(const Member& member, std::optional<double> finished_at,
              const OperationStatus& status);
  bool complete() const { return replies_ == ranks_; }

  // The next methods give the result, once the inquiry is complete.
  bool still_stalled() const { return !matched_ && !missing_.empty() && !waiting_rank_.empty(); }
  bool needs_finished_rank() const;
  bool deadlocked() const { return blocked_ || needs_finished_rank(); }
  bool others_at_work() const { return at_work_; }
  bool waits_for(const Member& member) const;
  std::string report() const;

 private:
  Stall stall_;
  size_t ranks_;
  double timeout_;
  size_t replies_ = 0;
  bool matched_ = false;
  bool blocked_ = false;  // A missing rank waits for another tensor.
  bool at_work_ = false;  // A missing rank has submitted something within the idle threshold.
  std::map<int32_t, std::string> missing_;  // What each missing rank is doing, by rank.
  std::string waiting_rank_;
  uint64_t calls_of_waiting_ = 0;
  // Of the finished ranks that lack the tensor, the one with the fewest calls.
  std::string finished_rank_;
  uint64_t calls_of_finished_ = 0;
  double finished_for_ = 0;  // The longest time for which any of those ranks has been finished.
};

}  // namespace bps

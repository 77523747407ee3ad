// The order and the pace in which a member asks the deputies after it has lost its scheduler. The
// member's control thread owns it.
#pragma once

#include <set>

#include "ps_core/control/job_record.h"
#include "ps_core/thread.h"

namespace bps {

class Search {
 public:
  Search(const JobRecord& record, const Timeouts& timeouts)
      : successors_(record.successors),
        // A deputy has to shake hands with every member.
        patience_(1 + 1e-3 * static_cast<double>(record.members)),
        // A deputy may wait a timeout for its own loss, and another for the members. Then it may
        // be lost itself.
        bound_(3 * timeouts.silence() + patience_ * static_cast<double>(successors_.size())) {}

  // The next deputy to ask. After the last comes the first again.
  const std::string& next() { return successors_[asked_++ % successors_.size()]; }
  // How long a deputy may take to answer. Each round is more patient than the last.
  double patience() const { return patience_ * static_cast<double>(1 + rounds()); }
  // How long to wait before the next one is asked. There is a pause only after a whole round.
  double pause() const { return asked_ != 0 && asked_ % successors_.size() == 0 ? 0.1 : 0; }
  // A deputy that refuses has left the job for good.
  void note_refusal(const std::string& deputy) { refused_.insert(deputy); }
  bool is_hopeless() const {
    return awake_since(began_) > bound_ ||
           std::all_of(successors_.begin(), successors_.end(),
                       [this](const auto& deputy) { return refused_.count(deputy) != 0; });
  }

 private:
  size_t rounds() const { return asked_ == 0 ? 0 : (asked_ - 1) / successors_.size(); }

  std::vector<std::string> successors_;
  double patience_;
  double bound_;
  double began_ = now();
  size_t asked_ = 0;
  std::set<std::string> refused_;
};

}  // namespace bps

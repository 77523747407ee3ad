#include "ps_core/control/scheduler/stall_coordinator.h"

#include "ps_core/thread.h"

namespace bps {
namespace {

// Routine inquiries are this far apart. Each takes two messages for each rank, and in a large job
// some rank is always reporting.
constexpr double kPauseSecondsPerRank = 1e-4;
// If many ranks are missing, they are likely all at the same line.
constexpr int kMaxStacks = 4;

}  // namespace

// One warning covers every wait that had begun by then.
bool StallCoordinator::has_warned_of(const Stall& stall) const {
  return stall.kind == StallKind::kWarning && now() - stall.waited < last_warning_;
}

void StallCoordinator::on_stalled(const Peer& peer, Stall stall) {
  if (peer.member.is_server || stall.tensor.size() > kMaxNameBytes ||
      stall.label.size() > kMaxNameBytes) {
    throw Garbled();
  }
  if (has_warned_of(stall)) return;
  // A rank soon repeats a routine check, so those are dropped and cannot crowd out other reports.
  const bool is_routine = stall.kind != StallKind::kWarning && stall.kind != StallKind::kFatal;
  if (is_routine && (inquiry_ || now() < paused_until_)) return;
  if (!inquiry_) {
    start_inquiry(peer, std::move(stall));
  } else {
    next_ = std::make_unique<std::pair<const Peer*, Stall>>(&peer, std::move(stall));
  }
}

void StallCoordinator::start_inquiry(const Peer& peer, Stall stall) {
  stalled_peer_ = &peer;
  send_to_involved_ranks(inquiry_.emplace(std::move(stall), ranks_, peer.timeout), Control::kQuery);
}

void StallCoordinator::send_to_involved_ranks(const StallInquiry& inquiry, Control type) const {
  for (const auto& peer : roster_) {
    if (!inquiry.involves(peer->member)) continue;
    peer->send(type, inquiry.stall().group, inquiry.stall().tensor);
  }
}

void StallCoordinator::ask_for_stacks(const StallInquiry& inquiry) const {
  int asked = 0;
  for (const auto& peer : roster_) {
    if (!inquiry.waits_for(peer->member)) continue;
    peer->send(Control::kHoldingUp, inquiry.stall().shown_name());
    if (++asked == kMaxStacks) return;
  }
}

void StallCoordinator::on_reply(const Peer& peer, const OperationStatus& status) {
  if (!inquiry_ || status.last_submitted.size() > kMaxNameBytes ||
      status.waiting_for.size() > kMaxNameBytes) {
    throw Garbled();
  }
  inquiry_->record(peer.member, peer.done_at, status);
  if (!inquiry_->complete()) return;
  const StallInquiry inquiry = std::move(*inquiry_);
  inquiry_.reset();
  paused_until_ = now() + kPauseSecondsPerRank * static_cast<double>(ranks_);
  conclude(inquiry);
  if (const auto next = std::move(next_)) on_stalled(*next->first, std::move(next->second));
}

void StallCoordinator::conclude(const StallInquiry& inquiry) {
  if (!inquiry.still_stalled()) return;
  const StallKind kind = inquiry.stall().kind;
  if (kind == StallKind::kDeadlockCheck) {
    if (inquiry.deadlocked()) send_to_involved_ranks(inquiry, Control::kDeadlocked);
    return;
  }
  if (inquiry.needs_finished_rank()) throw Failure(Cause::kPeerLost, inquiry.report());
  if (inquiry.others_at_work()) return;
  if (kind == StallKind::kFatal || kind == StallKind::kWarning) ask_for_stacks(inquiry);
  if (kind == StallKind::kFatal) {
    throw Failure(Cause::kStall,
                  inquiry.report() + " If the wait is meant, raise BYTEPS_STALL_TIMEOUT.");
  }
  if (kind == StallKind::kWarning) {
    last_warning_ = now();
    stalled_peer_->send(Control::kWarning, inquiry.report());
  }
}

}  // namespace bps

#include "ps_core/control/stall_desk.h"

#include "ps_core/thread.h"

namespace bps {
namespace {

// An inquiry takes two messages for each rank, and in a large job some rank is always asking.
constexpr double kRestSecondsPerRank = 1e-4;

}  // namespace

// One warning does for every wait that had begun by then.
bool StallDesk::has_warned_of(const Stall& stall) const {
  return stall.concern == Concern::kWarning && now() - stall.waited < last_warning_;
}

void StallDesk::on_stalled(const Peer& peer, Stall stall) {
  if (peer.member.is_server || stall.tensor.size() > kMaxNameBytes) throw Garbled();
  if (has_warned_of(stall)) return;
  // Routine questions are soon asked again, and must not crowd out the others.
  const bool is_routine = stall.concern != Concern::kWarning && stall.concern != Concern::kFatal;
  if (is_routine && (inquiry_ || now() < rests_until_)) return;
  if (!inquiry_) {
    inquire(peer, std::move(stall));
  } else {
    next_ = std::make_unique<std::pair<const Peer*, Stall>>(&peer, std::move(stall));
  }
}

void StallDesk::inquire(const Peer& peer, Stall stall) {
  stalled_peer_ = &peer;
  tell_concerned(inquiry_.emplace(std::move(stall), ranks_, peer.timeout), Control::kQuery);
}

void StallDesk::tell_concerned(const StallInquiry& inquiry, Control type) const {
  for (const auto& peer : roster_) {
    if (!inquiry.concerns(peer->member)) continue;
    peer->send(type, inquiry.stall().group, inquiry.stall().tensor);
  }
}

void StallDesk::on_reply(const Peer& peer, const Testimony& testimony) {
  if (!inquiry_ || testimony.last_submitted.size() > kMaxNameBytes ||
      testimony.waiting_for.size() > kMaxNameBytes) {
    throw Garbled();
  }
  inquiry_->record(peer.member, peer.has_finished || peer.has_suspended, testimony);
  if (!inquiry_->complete()) return;
  const StallInquiry inquiry = std::move(*inquiry_);
  inquiry_.reset();
  rests_until_ = now() + kRestSecondsPerRank * static_cast<double>(ranks_);
  conclude(inquiry);
  if (const auto next = std::move(next_)) on_stalled(*next->first, std::move(next->second));
}

void StallDesk::conclude(const StallInquiry& inquiry) {
  if (!inquiry.still_stalled()) return;
  const Concern concern = inquiry.stall().concern;
  if (concern == Concern::kCrossing) {
    if (inquiry.crossed()) tell_concerned(inquiry, Control::kCrossed);
    return;
  }
  if (inquiry.hopeless()) throw Failure(Cause::kPeerLost, inquiry.report());
  if (inquiry.others_at_work()) return;
  if (concern == Concern::kFatal) {
    throw Failure(Cause::kStall,
                  inquiry.report() + " If the wait is meant, raise BYTEPS_STALL_TIMEOUT.");
  }
  if (concern == Concern::kWarning) {
    last_warning_ = now();
    stalled_peer_->send(Control::kNotice, inquiry.report());
  }
}

}  // namespace bps

// How a Membership begins when it succeeds a lost scheduler: it rebuilds that one's state from
// what the members have told the deputy.
#include "ps_core/control/scheduler/membership.h"
#include "ps_core/thread.h"

namespace bps {
namespace {

// Whether the member's line belongs to the generation that is taken over, and that has not ended.
bool is_in(const Peer& peer, const Roster& roster) {
  const Standing& standing = peer.standing;
  return standing.roster == roster.job && standing.stage != Standing::kWaiting &&
         standing.stage != Standing::kAway;
}

}  // namespace

void Membership::take_over(const Takeover& takeover, const Arrivals& arrivals) {
  const JobRecord& record = takeover.record();
  generations_ = takeover.roster().generation + 1;
  roles_not_seen_ = 0;
  waiting_since_.reset();
  clock_offset_ = record.clock_offset;
  for (const auto& roster : record.rosters) {
    electorate_.inherit(roster->members);
    for (const Member& member : roster->members) {
      if (takeover.absence_of(member.process).has_left) electorate_.strike_off(member.process);
    }
  }

  Peers others;  // The arrivals that get no place in the roster.
  const Peers roster = fill_seats(takeover, arrivals, others);
  generation_ = std::make_unique<Generation>(roster, takeover);
  const bool goes_on = !regroup_if_begun(takeover, arrivals);
  for (const auto& peer : others) admit_after_takeover(peer, takeover);
  holders_.take_over(takeover, arrivals, goes_on);
  // The ranks come first, so a generation that has lost one never counts as running here.
  for (const auto& peer : roster) {
    if (peer->link != nullptr || peer->is_gone() || ended_at_) continue;
    lose(peer, {Cause::kPeerLost, takeover.absence_of(peer->member.process).cause});
  }
  note_start();
  for (const auto& [peer, backlog, has_answered] : arrivals) {
    for (const auto& [type, payload] : backlog) {
      if (peers_.count(peer->link->tag) == 0) break;
      on_message(*peer->link, {static_cast<std::byte>(type)}, payload);
    }
  }
}

// Returns a Peer for each place of the roster. It has no link if that member has not come, or has
// come only to wait for the next generation.
Peers Membership::fill_seats(const Takeover& takeover, const Arrivals& arrivals, Peers& others) {
  const auto& rosters = takeover.record().rosters;
  std::map<std::string, std::shared_ptr<Peer>> seated;
  for (const Seat& seat : takeover.seats()) {
    if (!seat.is_lost) seated[seat.member.process] = nullptr;
  }
  for (const auto& [peer, backlog, has_answered] : arrivals) {
    // The member may have voted in a roster that this process does not know. But if this process
    // is in that roster too, it cannot have started.
    const uint64_t id = peer->standing.roster;
    if (id != 0 && !peer->standing.roster_has_receiver &&
        std::none_of(rosters.begin(), rosters.end(),
                     [id](const auto& known) { return known->job == id; })) {
      electorate_.disqualify(peer->member.process);
    }
    peer->last_heard = peer->followed_at = now();
    const auto seat = seated.find(peer->member.process);
    if (seat != seated.end() && seat->second == nullptr && has_answered &&
        peer->standing.stage != Standing::kWaiting) {
      enrol(seat->second = peer);
    } else {
      others.push_back(peer);
    }
  }
  Peers roster;
  for (const Seat& seat : takeover.seats()) {
    std::shared_ptr<Peer> peer = seat.is_lost ? nullptr : seated[seat.member.process];
    if (peer == nullptr) peer = std::make_shared<Peer>(Registration(), channel_, nullptr, now());
    peer->member = seat.member;
    peer->state = seat.is_lost ? Peer::State::kGone : Peer::State::kInRoster;
    if (peer->link == nullptr && !seat.is_lost) note_line(peer);
    roster.push_back(peer);
  }
  return roster;
}

// Returns whether some member shows that the lost scheduler had ended the generation, or that it
// had not begun for all ranks.
bool Membership::regroup_if_begun(const Takeover& takeover, const Arrivals& arrivals) {
  const Roster& roster = takeover.roster();
  std::set<std::string> seated;
  for (const Seat& seat : takeover.seats()) {
    if (!seat.is_lost) seated.insert(seat.member.process);
  }
  bool has_begun = false;
  std::optional<std::string> cause;
  for (const auto& [peer, backlog, has_answered] : arrivals) {
    const Standing& standing = peer->standing;
    if (seated.count(peer->member.process) == 0 || is_in(*peer, roster)) continue;
    // A server that has yet to get this roster is only lost, and then replaces itself.
    has_begun |= !peer->member.is_server || standing.roster == roster.job ||
                 standing.stage != Standing::kWaiting;
    if (standing.stage == Standing::kAway && cause.value_or("").empty()) {
      cause = standing.regrouping_cause;
    }
  }
  if (!has_begun) return false;
  if (!cause && is_elastic()) cause = takeover.record().loss;
  begin_regrouping(cause.value_or("").empty()
                       ? std::nullopt
                       : std::optional(Failure(Cause::kPeerLost, cause.value_or(""))));
  return true;
}

void Membership::admit_after_takeover(const std::shared_ptr<Peer>& peer, const Takeover& takeover) {
  try {
    const bool is_awaited = peer->member.is_server && takeover.awaits(peer->member.process);
    if (!is_awaited || peer->standing.stage != Standing::kWaiting ||
        line_of(peer->member, Peer::State::kWaiting)) {
      refuse_if_dropped(*peer);
    }
    if (peer->is_gone()) return;
    peer->check(config_);
    peer->stands_by = is_awaited && generation_ != nullptr;
    add_to_waiting(peer);
  } catch (const Failure& failure) {
    peer->dismiss(failure);
  } catch (const Garbled&) {
    peer->link->close();
    peer->state = Peer::State::kGone;
  }
}

}  // namespace bps

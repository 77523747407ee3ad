#include "ps_core/control/scheduler/takeover.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/reasons.h"

namespace bps {
namespace {

// Most members come within this time, and need no call.
constexpr double kFirstCallSeconds = 0.05;
// If the scheduler has been silent for the timeout, so has any member on its host that does not
// answer a call within this time.
constexpr double kSameHostSeconds = 1.5;
// A member whose deputy answers may need the whole timeout to notice the loss, and then this to
// come.
constexpr double kWayHereSeconds = 2;

}  // namespace

Takeover::Takeover(Channel& channel, JobRecord record, const Timeouts& timeouts,
                   std::string own_address, const std::string& lost_scheduler)
    : channel_(channel),
      record_(std::move(record)),
      timeouts_(timeouts),
      own_address_(std::move(own_address)),
      began_(now()),
      next_call_(began_ + kFirstCallSeconds) {
  if (record_.was_silent) lost_host_ = ip_of(lost_scheduler);
  for (const Standby& standby : record_.standbys) {
    awaited_[standby.process] = {"a server (" + ip_of(standby.deputy) + ")", standby.deputy};
  }
  // A rank of an earlier roster has a vote, unless the call shows that it has left.
  for (const auto& known : record_.rosters) {
    for (const Member& member : known->members) {
      if (member.is_server && known.get() != &roster()) continue;
      awaited_[member.process] = {member.name(), member.deputy};
    }
  }
  for (const Member& member : roster().members) seats_.push_back({member});
  for (const News& news : record_.news) apply(news);
}

Takeover::~Takeover() {
  for (const auto& [link, awaited] : calls_) awaited->call->close();
}

void Takeover::apply(const News& news) {
  const std::string& bytes = news.fields_as_sent;
  Reader reader(channel_.pool.copy(bytes.data(), bytes.size()));
  if (news.type == Control::kHolderNews) {
    has_first_list_of_holders_ |= bytes.empty();
    if (bytes.empty()) return;
    const auto holder = reader.get<HolderNews>();
    holders_[holder.process] = holder;
    if (holder.state == HolderNews::kLost && holder.is_server) stop_awaiting(holder.process);
    return;
  }
  const auto change = reader.get<ServerChange>();
  if (news.type != Control::kServerChange || change.roster_index >= seats_.size() ||
      !change.server.is_server || change.server.rank != seats_[change.roster_index].member.rank ||
      !seats_[change.roster_index].member.is_server ||
      change.server.addresses.size() != seats_[change.roster_index].member.addresses.size()) {
    throw Garbled();
  }
  const bool is_lost = change.kind == ServerChange::kLost;
  seats_[change.roster_index] = {change.server, is_lost, change.kind == ServerChange::kLinked};
  stop_awaiting(change.server.process);
  // A server that was lost at one place of the roster may have come back at another.
  for (const auto& [member, is_gone, is_linked] : seats_) {
    if (!is_gone && member.process == change.server.process) {
      awaited_[member.process] = {member.name(), member.deputy};
    }
  }
}

void Takeover::stop_awaiting(const std::string& process) {
  const auto entry = awaited_.extract(process);
  if (entry.empty() || entry.mapped().call == nullptr) return;
  calls_.erase(entry.mapped().call.get());
  entry.mapped().call->close();
}

void Takeover::on_arrival(const Peer& peer) const {
  const bool has_same_roster = peer.standing.roster == roster().job;
  peer.send(Control::kGathering,
            has_same_roster ? static_cast<uint32_t>(record_.news.size()) : peer.standing.news);
}

void Takeover::on_news(const Peer& peer, Reader& reader) {
  const auto index = reader.get<uint32_t>();
  const auto news = reader.get<News>();
  if (peer.standing.roster != roster().job || index != record_.news.size()) return;
  apply(news);
  record_.news.push_back(news);
}

bool Takeover::on_answer(const Link& link) {
  const auto found = calls_.find(&link);
  if (found != calls_.end()) found->second->has_answered = true;
  return found != calls_.end();
}

// A refusal may also come from a firewall, or from a rank that went on without this part of the job
// and has ended since. So it shows that a rank has left only within a timeout of
// JobRecord::united_at.
bool Takeover::on_closed(const Link& link, const std::string& reason) {
  const auto entry = calls_.extract(&link);
  if (entry.empty()) return false;
  Awaited& awaited = *entry.mapped();
  awaited.call.reset();
  if (is_refusal(reason)) {
    give_up(awaited, gone_text(reason), now() - record_.united_at < timeouts_.silence());
  }
  return true;
}

void Takeover::give_up(Awaited& awaited, const std::string& what_happened, bool has_left) const {
  const std::string cause = awaited.name + " " + what_happened;
  awaited.absence = {has_left ? cause : record_.loss + " And " + cause, has_left};
}

// A deputy answers a call at once. If it is taking over too, or has, its answer says so.
void Takeover::call(Awaited& awaited, bool is_due) {
  const double waited = awake_since(began_);
  const bool shares_fate = !awaited.has_answered && ip_of(awaited.deputy) == lost_host_;
  const double limit = timeouts_.silence() + (awaited.has_answered ? kWayHereSeconds : 0);
  if (waited > (shares_fate ? kSameHostSeconds : limit)) {
    return give_up(awaited, "stopped answering too.", false);
  }
  if (!is_due) return;
  if (awaited.call == nullptr) {
    try {
      awaited.call = channel_.van->connect(awaited.deputy);
    } catch (const std::invalid_argument&) {
      return give_up(awaited, "has given an address that makes no sense.", false);
    }
    calls_[awaited.call.get()] = &awaited;
  }
  channel_.send(*awaited.call, Control::kRollCall, claim().first, claim().second);
}

bool Takeover::do_due_work(const Arrivals& arrivals) {
  // If a process has two lines, the one that waits for the next roster is the one that counts.
  std::map<std::string, std::pair<bool, bool>> lines;  // Whether it waits, and has answered.
  for (const auto& [peer, backlog, has_answered] : arrivals) {
    auto& best = lines[peer->member.process];
    best = std::max(best, std::pair(peer->standing.stage == Standing::kWaiting, has_answered));
  }
  const bool is_due = now() >= next_call_;
  if (is_due) next_call_ = now() + timeouts_.heartbeat();
  bool is_complete = true;
  for (auto& [process, awaited] : awaited_) {
    if (awaited.absence || lines[process].second) continue;
    call(awaited, is_due);
    is_complete &= awaited.absence.has_value();
  }
  return is_complete;
}

Absence Takeover::absence_of(const std::string& process) const {
  const auto found = awaited_.find(process);
  return found != awaited_.end() ? found->second.absence.value_or(Absence()) : Absence();
}

}  // namespace bps

#include "ps_core/control/scheduler/deputy.h"

#include <system_error>

#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr double kBusySeconds = 0.01;
constexpr double kIdleSeconds = 0.5;
// Members wait this long for the deputy's own process, once that has begun to search. It may have
// another list of successors than they, and be waiting for one of them.
constexpr double kOwnSearchSeconds = 2;

}  // namespace

Deputy::Deputy(Options options)
    : options_(std::move(options)),
      channel_(options_.first_scheduler, options_.timeouts.peer),
      address_(channel_.van->listen(options_.listen_address)) {
  channel_.receiver = this;
}

bool Deputy::is_telling_the_end() const {
  return membership_ != nullptr && membership_->has_ended() && !membership_->can_exit();
}

double Deputy::do_due_work() {
  put_up_signpost();
  if (membership_ != nullptr && membership_->has_stood_down()) {
    membership_.reset();
    channel_.receiver = this;
  }
  if (takeover_ != nullptr && takeover_->do_due_work(arrivals_)) act();
  if (membership_ != nullptr) return membership_->do_due_work();
  if (takeover_ == nullptr) direct_arrivals();
  return arrivals_.empty() ? kIdleSeconds : kBusySeconds;
}

// Another process may have the port: a frozen scheduler, or another deputy on this host.
void Deputy::put_up_signpost() {
  if (has_signpost_ || now() < next_signpost_attempt_) return;
  if (record_->get(&JobRecord::scheduler).empty()) return;
  next_signpost_attempt_ = now() + kIdleSeconds;
  if (channel_.signpost_van == nullptr) channel_.signpost_van = channel_.another_van();
  try {
    channel_.signpost_van->listen(options_.signpost_address);
    has_signpost_ = true;
  } catch (const std::system_error&) {
    return;
  }
}

Arrivals::iterator Deputy::arrival_at(const Link& link) {
  return std::find_if(arrivals_.begin(), arrivals_.end(),
                      [&](const Arrival& arrival) { return arrival.peer->link.get() == &link; });
}

void Deputy::on_message(Link& link, const Label& label, Buffer payload) {
  const Control type = type_of(label);
  Reader reader(payload);
  try {
    if (takeover_ != nullptr && takeover_->on_answer(link)) {
      if (type == Control::kRedirect) yield_to(reader.get<std::string>());
      return;
    }
    const auto arrival = arrival_at(link);
    if (arrival == arrivals_.end()) return on_first_message(link, type, reader);
    if (type == Control::kHeartbeat) return arrival->peer->send(Control::kHeartbeat);
    if (type == Control::kGathering) return void(arrival->has_answered = true);
    if (type != Control::kNews)
      return void(arrival->backlog.emplace_back(type, std::move(payload)));
    if (takeover_ != nullptr) takeover_->on_news(*arrival->peer, reader);
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void Deputy::on_closed(Link& link, const std::string& reason) {
  if (takeover_ != nullptr && takeover_->on_closed(link, reason)) return;
  if (const auto arrival = arrival_at(link); arrival != arrivals_.end()) arrivals_.erase(arrival);
}

// Other messages come from a member that has been sent elsewhere, and has yet to read that.
void Deputy::on_first_message(Link& link, Control type, Reader& reader) {
  if (type == Control::kRegister) return on_arrival(link, reader);
  if (type == Control::kRollCall) return on_roll_call(link, reader);
  if (type == Control::kStatus) {
    const std::string followed = record_->get(&JobRecord::scheduler);
    if (followed == address_) return link.close();
    channel_.send(link, Control::kRedirect,
                  followed.empty() ? options_.first_scheduler.address : followed);
  }
}

void Deputy::on_arrival(Link& link, Reader& reader) {
  if (reader.get<uint32_t>() != kProtocolVersion) return channel_.send(link, other_version());
  const auto peer = Peer::read(reader, channel_, link, now());
  arrivals_.push_back({peer});
  if (takeover_ != nullptr) return takeover_->on_arrival(*peer);
  const auto& lost = peer->standing.lost_scheduler;
  if (peer->member.process != options_.process || !lost || peer->standing.roster == 0 ||
      record_->get(&JobRecord::rosters).empty()) {
    return;
  }
  takeover_ = std::make_unique<Takeover>(channel_, record_->copy(), options_.timeouts, address_,
                                         lost->empty() ? options_.first_scheduler.address : *lost);
  for (const Arrival& arrival : arrivals_) takeover_->on_arrival(*arrival.peer);
}

void Deputy::on_roll_call(Link& link, Reader& reader) {
  const Takeover::Claim claim{reader.get<uint32_t>(), reader.get<std::string>()};
  if (takeover_ != nullptr && takeover_->claim() > claim) {
    return channel_.send(link, Control::kRedirect, address_);
  }
  channel_.send(link, Control::kHeartbeat);
}

void Deputy::direct_arrivals() {
  const auto [followed, is_searching, united_at] = record_->with([](const JobRecord& record) {
    return std::tuple(record.scheduler, record.is_searching, record.united_at);
  });
  if (!is_searching || arrivals_.empty()) waiting_since_ = now();
  if (now() - waiting_since_ > kOwnSearchSeconds) {
    for (const Arrival& arrival : std::exchange(arrivals_, {})) arrival.peer->link->close();
  }
  if (is_searching || followed == address_) return;
  for (Arrival& arrival : std::exchange(arrivals_, {})) {
    const Peer& peer = *arrival.peer;
    if (!followed.empty() && peer.standing.lost_scheduler != followed) {
      peer.send(Control::kRedirect, followed);
    } else if (united_at > peer.came_at) {
      peer.send(Failure(Cause::kPeerLost, peer.member.name() +
                                              " has lost the scheduler, which the others still "
                                              "hear. Check the network of its host."));
    } else {
      arrivals_.push_back(std::move(arrival));
    }
  }
}

void Deputy::yield_to(const std::string& scheduler) {
  takeover_.reset();
  for (const Arrival& arrival : std::exchange(arrivals_, {})) {
    arrival.peer->send(Control::kRedirect, scheduler);
  }
}

void Deputy::act() {
  const std::unique_ptr<Takeover> takeover = std::move(takeover_);
  membership_ = std::make_unique<Membership>(channel_, takeover->record().config, address_,
                                             options_.timeouts);
  membership_->take_over(*takeover, std::exchange(arrivals_, {}));
  membership_->do_due_work();
  if (membership_->has_ended()) return;
  membership_->status_server().listen_for_own_user(options_.timeouts.peer);
  log(Level::kWarning, takeover->record().loss +
                           " This rank has taken over as the scheduler. New roles and `bps " +
                           "status` find it at " + options_.signpost_address +
                           ", or at that port of any other host of the job.");
}

}  // namespace bps

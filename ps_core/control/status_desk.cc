#include "ps_core/control/status_desk.h"

#include <unistd.h>

#include <random>
#include <system_error>

#include "ps_core/thread.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr size_t kMostAskers = 16;

RoleStatus::State state_of(const Peer& peer, bool job_runs) {
  if (peer.is_gone()) return RoleStatus::kLost;
  if (peer.state == Peer::State::kAway) return RoleStatus::kAway;
  if (peer.state == Peer::State::kWaiting || !job_runs || !peer.is_ready) {
    return RoleStatus::kWaiting;
  }
  return peer.has_finished || peer.has_suspended ? RoleStatus::kFinished : RoleStatus::kRunning;
}

}  // namespace

void StatusDesk::listen_for_own_user(double timeout) {
  try {
    channel_.side_van = make_van("shm", {channel_.poller, channel_.pool, *this, timeout});
    channel_.side_van->listen(status_socket_prefix() + std::to_string(getpid()) + "-" +
                              std::to_string(std::random_device()()));
  } catch (const std::system_error& error) {
    log(Level::kInfo, std::string("`bps status` will not find this job: ") + error.what());
  }
}

void StatusDesk::on_message(Link& link, const Label& label, Buffer payload) {
  Reader reader(std::move(payload));
  try {
    if (type_of(label) != Control::kStatus) throw Garbled();
    on_question(link, reader);
  } catch (const Garbled&) {
    link.close();
    forget(link);
  }
}

void StatusDesk::on_question(Link& link, Reader& reader) {
  if (reader.get<uint32_t>() != kProtocolVersion) {
    return channel_.send(link, Control::kStatus, kProtocolVersion);
  }
  for (const auto& [ticket, asker] : askers_) {
    if (asker.get() == &link) throw Garbled();  // One question for each link.
  }
  if (askers_.size() == kMostAskers) askers_.extract(askers_.begin()).mapped()->close();
  const uint64_t ticket = next_ticket_++;
  askers_[ticket] = link.shared_from_this();
  auto [overview, peers] = survey_();
  overview.detail.resize(std::min(overview.detail.size(), kMaxTextBytes));
  overview.roles = static_cast<uint32_t>(peers.size());
  channel_.send(link, Control::kStatus, kProtocolVersion, overview);
  for (const auto& peer : peers) {
    const Member& member = peer->member;
    const RoleStatus role{peer->link->tag,  state_of(*peer, overview.stage == Overview::kRunning),
                          member.is_server, member.rank,
                          member.place,     now() - peer->last_heard};
    channel_.send(link, Control::kRole, role);
    if (role.is_asked()) peer->send(Control::kSample, ticket);
  }
}

void StatusDesk::on_sample(const Peer& peer, Reader& reader) {
  const auto asker = askers_.find(reader.get<uint64_t>());
  const auto sample = reader.get<std::string>();
  if (asker == askers_.end()) return;
  channel_.send(*asker->second, Control::kSample, int32_t{peer.link->tag}, sample);
}

void StatusDesk::forget(const Link& link) {
  for (auto entry = askers_.begin(); entry != askers_.end();) {
    entry = entry->second.get() == &link ? askers_.erase(entry) : std::next(entry);
  }
}

}  // namespace bps

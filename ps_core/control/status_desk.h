// Answers `bps status`: it lists the roles, asks each for a sample, and passes those on as they
// come. It waits for nobody, and nothing that an asker does reaches the job.
#pragma once

#include <functional>
#include <map>

#include "ps_core/control/peer.h"
#include "ps_core/control/status.h"

namespace bps {

class StatusDesk final : Receiver {
 public:
  using Survey = std::function<std::pair<Overview, Peers>()>;

  StatusDesk(Channel& channel, Survey survey) : channel_(channel), survey_(std::move(survey)) {}

  void listen_for_own_user(double timeout);
  void on_question(Link& link, Reader& reader);
  void on_sample(const Peer& peer, Reader& reader);
  void forget(const Link& link);

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& /*reason*/) override { forget(link); }

  Channel& channel_;
  Survey survey_;
  std::map<uint64_t, std::shared_ptr<Link>> askers_;  // By their tickets.
  uint64_t next_ticket_ = 0;
};

}  // namespace bps

// A deputy's roll call after the scheduler's loss. It finds out, for each member of the job,
// whether that member has come or is lost. The deputy's thread owns it.
#pragma once

#include <map>

#include "ps_core/control/job_record.h"
#include "ps_core/control/scheduler/peer.h"

namespace bps {

// A member's line to a deputy that is not the scheduler yet.
struct Arrival {
  std::shared_ptr<Peer> peer;
  std::vector<std::pair<Control, Buffer>> backlog = {};  // What it has sent for the scheduler.
  // Until it has answered kGathering, the member may have given this link up for another.
  bool has_answered = false;
};
using Arrivals = std::vector<Arrival>;

// One place of the roster, as the generation's news has left it.
struct Seat {
  Member member;
  bool is_lost = false;
  bool is_linked = true;  // False for a replacement that does not have all of its links yet.
};

// Why a member has not come.
struct Absence {
  std::string cause;
  bool has_left = false;  // Its process has ended, and cannot have voted elsewhere.
};

class Takeover {
 public:
  Takeover(Channel& channel, JobRecord record, const Timeouts& timeouts, std::string own_address,
           const std::string& lost_scheduler);
  Takeover(const Takeover&) = delete;
  Takeover& operator=(const Takeover&) = delete;
  ~Takeover();

  // Of two deputies that take over at once, the one with the larger claim goes on.
  using Claim = std::pair<uint32_t, std::string>;
  Claim claim() const { return {roster().generation, own_address_}; }

  void on_arrival(const Peer& peer) const;
  void on_news(const Peer& peer, Reader& reader);
  // These two return false if the link is none of those to the absent members' deputies.
  bool on_answer(const Link& link);
  bool on_closed(const Link& link, const std::string& reason);
  // Calls the absent members. Returns true once each member has come or is given up.
  bool do_due_work(const Arrivals& arrivals);

  Channel& channel() const { return channel_; }
  const JobRecord& record() const { return record_; }
  const Roster& roster() const { return *record_.rosters.back(); }
  const std::vector<Seat>& seats() const { return seats_; }
  const std::map<std::string, HolderNews>& holders() const { return holders_; }  // The latest.
  bool has_first_list_of_holders() const { return has_first_list_of_holders_; }
  bool awaits(const std::string& process) const { return awaited_.count(process) != 0; }
  Absence absence_of(const std::string& process) const;

 private:
  struct Awaited {
    std::string name;
    std::string deputy;
    std::shared_ptr<Link> call = nullptr;
    bool has_answered = false;
    std::optional<Absence> absence = std::nullopt;
  };

  void apply(const News& news);
  void call(Awaited& awaited, bool is_due);
  void give_up(Awaited& awaited, const std::string& what_happened, bool has_left) const;
  void stop_awaiting(const std::string& process);

  Channel& channel_;
  JobRecord record_;
  Timeouts timeouts_;
  std::string own_address_;
  std::string lost_host_;  // The lost scheduler's IP address, if it fell silent.
  double began_;
  double next_call_;
  std::vector<Seat> seats_;
  std::map<std::string, HolderNews> holders_;
  bool has_first_list_of_holders_ = false;
  std::map<std::string, Awaited> awaited_;  // By process.
  std::map<const Link*, Awaited*> calls_;
};

}  // namespace bps

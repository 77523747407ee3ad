// The scheduler's logic: who belongs to the job, who is still alive, and how the job ends. Every
// failure is reported here, and the first one is the cause that every role shows. The scheduler's
// thread owns it.
//
// A job runs in generations. A generation ends when all of its ranks have finished or suspended, or
// when one is lost. After a suspension, or a loss in an elastic job, the members regroup: each
// registers again, and the next generation starts once its roster is complete.
//
// A *line* is one link from a process to the scheduler, and has one Peer. A process that regroups
// has two lines for a while.
#pragma once

#include <unordered_map>

#include "ps_core/control/scheduler/electorate.h"
#include "ps_core/control/scheduler/generation.h"
#include "ps_core/control/scheduler/holder_list.h"
#include "ps_core/control/scheduler/roster_builder.h"
#include "ps_core/control/scheduler/status_server.h"
#include "ps_core/control/scheduler/successors.h"

namespace bps {

class Membership final : Receiver {
 public:
  // From now on it gets the messages of `channel`, which listens at `address`.
  Membership(Channel& channel, JobConfig config, std::string address, const Timeouts& timeouts);
  // Goes on with a lost scheduler's job. Call it first, if at all.
  void take_over(const Takeover& takeover, const Arrivals& arrivals);

  StatusServer& status_server() { return status_server_; }
  // Updates the roster and checks the timeouts. Call it before each Channel::poll(). Returns for
  // how many seconds that may sleep.
  double do_due_work();
  // Ends the job, well or with `failure`, and tells every member. Only the first call counts.
  void end(std::optional<Failure> failure);
  // Whether the job has ended, and its roles have heard so or have had enough time to.
  bool can_exit() const;
  bool has_ended() const { return ended_at_.has_value(); }
  // Whether it has left the job to a successor. It then counts as ended, but has told nobody.
  bool has_stood_down() const { return has_stood_down_; }
  const std::optional<Failure>& failure() const { return failure_; }

 private:
  using State = Peer::State;

  // In membership.cc.
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void on_member(const std::shared_ptr<Peer>& peer, Control type, Reader& reader);
  void on_heartbeat(Peer& peer, Reader& reader) const;
  void on_unreachable_holder(const Peer& rank, Reader& reader);
  void check_timeouts();
  void lose(const std::shared_ptr<Peer>& peer, const Failure& failure);
  void strike_off_if_sure(const Peer& peer);
  void stand_down();
  std::string partition_hint(const Peer& lost) const;
  std::pair<Overview, Peers> snapshot() const;

  // In membership_registration.cc.
  void on_unregistered(Link& link, Control type, Reader& reader);
  void refuse_if_dropped(Peer& peer) const;
  void enrol(const std::shared_ptr<Peer>& peer);
  void note_line(const std::shared_ptr<Peer>& peer);
  bool is_away(const Member& member) const;
  std::shared_ptr<Peer> line_of(const Member& member, State state) const;
  void add_to_waiting(const std::shared_ptr<Peer>& peer);

  // In membership_roster.cc.
  void begin_regrouping(const std::optional<Failure>& failure);
  std::string cause_prefix() const;  // The regrouping's cause and a space, or "".
  void update_roster();
  void check_quorum() const;
  void warn_of_further_losses();
  void handle_late_arrivals();
  void check_start_timeout(double waited);
  void note_start();

  // In membership_takeover.cc.
  Peers fill_seats(const Takeover& takeover, const Arrivals& arrivals, Peers& others);
  bool regroup_if_begun(const Takeover& takeover, const Arrivals& arrivals);
  void admit_after_takeover(const std::shared_ptr<Peer>& peer, const Takeover& takeover);

  bool is_before_first_generation() const { return generations_ == 0; }
  bool is_elastic() const { return config_.min_ranks != 0; }

  Channel& channel_;
  StatusServer status_server_{channel_, [this] { return snapshot(); }};
  std::string address_;
  JobConfig config_;
  Timeouts timeouts_;
  // Workers and servers that have yet to register. A rank counts as 1 / local size of a worker.
  double roles_not_seen_;

  std::unordered_map<int, std::shared_ptr<Peer>> peers_;  // By their links' tags.
  int next_tag_ = 0;
  // By the id of each process that has ever registered: its peers.
  std::unordered_map<std::string, std::vector<std::weak_ptr<Peer>>> lines_;
  // The peers that wait for a generation, and the lost servers whose roster indices the next
  // generation may keep for replacements.
  Peers waiting_;
  Peers away_;  // Members of the last generation that have yet to register again.
  std::unique_ptr<Generation> generation_;  // Null before the first, and while regrouping.
  uint32_t generations_ = 0;
  HolderList holders_{config_.shared_memory};
  bool needs_roster_update_ = true;
  double next_roster_update_ = 0;
  double last_check_;

  uint64_t last_started_ = 0;  // A generation's id.
  Electorate electorate_;
  Successors successors_;
  double united_at_;         // As in JobRecord.
  double clock_offset_ = 0;  // A successor's clock goes on from the lost scheduler's.
  bool has_stood_down_ = false;

  // The next members matter only while no generation runs.
  // Whether `config_` gives the next generation's size, as at the start and after resume().
  // Otherwise an elastic job goes on with whoever is there.
  bool has_fixed_size_ = true;
  bool some_have_finished_ = false;
  std::optional<Failure> regrouping_cause_;
  std::vector<std::string> also_lost_;  // Names of the ranks lost while regrouping.
  std::optional<double> waiting_since_;
  double next_reminder_ = 0;
  std::string missing_;  // Who is missing, for messages.

  std::optional<double> ended_at_;
  std::optional<Failure> failure_;
};

}  // namespace bps

// Who belongs to the job, who is still alive, and how the job ends. Whatever goes wrong is reported
// here, and the first cause is the one that every role shows.
//
// A job lives in generations. One ends when all of its ranks have finished or suspended, or when
// one is lost. After a suspension, or a loss in an elastic job, there is a recess, and then the
// next.
#pragma once

#include <unordered_map>

#include "ps_core/control/generation.h"
#include "ps_core/control/roll_call.h"
#include "ps_core/control/status_desk.h"

namespace bps {

class Membership final : Receiver {
 public:
  Membership(Terms terms, const ControlAddress& address, const Timeouts& timeouts);

  Channel& channel() { return channel_; }
  StatusDesk& status_desk() { return status_desk_; }
  double attend();  // Before each turn of the channel. Returns how long that may take.
  void end(std::optional<Failure> failure);
  bool may_leave() const;
  const std::optional<Failure>& failure() const { return failure_; }

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void on_newcomer(Link& link, Control type, Reader& reader);
  void on_member(const std::shared_ptr<Peer>& peer, Control type, Reader& reader);
  void take_in(const std::shared_ptr<Peer>& peer);
  void lose(const std::shared_ptr<Peer>& peer, const Failure& failure);
  std::string self_doubt(const Peer& lost) const;
  void begin_recess(const std::optional<Failure>& failure);
  std::pair<Overview, Peers> survey() const;

  void check_clocks(double time);
  void check_gathering(double waited);
  void call_the_roll();
  void give_warnings();
  void seat_latecomers();
  bool is_first() const { return generations_ == 0; }
  bool is_elastic() const { return terms_.min_ranks != 0; }

  Channel channel_;
  StatusDesk status_desk_{channel_, [this] { return survey(); }};
  std::string address_;
  Terms terms_;
  Timeouts timeouts_;
  bool is_open_;  // It has no token, and has yet to warn of that.
  bool is_on_network_;
  double roles_untold_;  // Workers and servers that have not been here yet.

  std::unordered_map<int, std::shared_ptr<Peer>> peers_;  // By their links' tags.
  int next_tag_ = 0;
  Peers waiting_;  // With the lost servers whose seats the next generation may keep.
  Peers away_;
  std::unique_ptr<Generation> generation_;
  uint32_t generations_ = 0;
  bool has_news_ = true;
  double next_roll_call_ = 0;
  double last_check_;

  // While no generation runs.
  bool goes_by_terms_ = true;
  bool some_have_finished_ = false;
  std::optional<Failure> cause_of_recess_;
  std::vector<std::string> also_lost_;
  std::optional<double> gathering_since_;
  double next_reminder_ = 0;
  std::string missing_;

  std::optional<double> ended_at_;
  std::optional<Failure> failure_;
};

}  // namespace bps

// Membership, liveness and the end of the job, on a thread of its own. It sees no tensor.
// Whatever goes wrong is reported here, and the first report is the one that every role shows.
#pragma once

#include <atomic>
#include <deque>
#include <limits>
#include <thread>

#include "ps_core/control/admission.h"
#include "ps_core/control/channel.h"
#include "ps_core/control/outcome.h"
#include "ps_core/control/stall_inquiry.h"

namespace bps {

class Scheduler final : Receiver {
 public:
  // With a `problem`, it runs only to tell the other roles of that.
  Scheduler(const Terms& terms, const ControlAddress& address, double timeout, double start_timeout,
            const std::string& problem);
  ~Scheduler() override;

  Outcome& outcome() { return outcome_; }
  const std::string& address() const { return address_; }  // With the port, if it chose one.

 private:
  enum class Phase : uint8_t { kGathering, kConnecting, kRunning, kOver };

  struct Peer {
    Member member;
    std::shared_ptr<Link> link;  // Null once it has left.
    double timeout = 0;
    double last_heard = 0;
    bool finished = false;
  };

  void run();
  void check_clocks();
  bool may_leave() const;

  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void on_newcomer(Link& link, Control type, Reader& reader);
  void on_member(Peer& peer, Control type, Reader& reader);
  void join(Link& link, Reader& reader);
  void send_roster();
  void on_stalled(Peer& peer, Stall stall);
  void inquire(Peer& peer, Stall stall);
  void conclude(const StallInquiry& inquiry);
  void tell_concerned(const StallInquiry& inquiry, Control type);
  void on_reply(const Peer& peer, Reader& reader);
  void on_finished(Peer& peer);
  void lose(Peer& peer, const std::string& how);
  void end(std::optional<Failure> failure);

  Channel channel_;
  std::string address_;
  Admission admission_;
  double start_timeout_;
  double roles_untold_;  // Workers and servers that have not been here yet.

  Phase phase_ = Phase::kGathering;
  std::deque<Peer> peers_;  // A link's tag is its index here.
  size_t ranks_ = 0;
  size_t ready_ = 0;
  size_t finished_ = 0;
  double began_;
  double next_reminder_;
  double last_check_;
  double ended_at_ = 0;
  std::optional<Failure> failure_;

  std::optional<StallInquiry> inquiry_;
  Peer* stalled_peer_ = nullptr;
  std::unique_ptr<std::pair<Peer*, Stall>> next_stall_;
  double last_warning_ = -std::numeric_limits<double>::infinity();

  Outcome outcome_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace bps

// The part of each member's process that can become the scheduler. Its thread owns it.
// docs/internals/succession.md has the protocol.
//
// A deputy is in one of three states:
//
// - It *stands by*. It sends whoever comes to the scheduler that its own process follows. Those who
//   have lost that very scheduler have to wait.
// - It *takes over*, once its own process has lost the scheduler and come to it.
// - It *acts*: a Membership has its channel, until that stands down.
//
// Its port is open for as long as its process is in the job, so a refusal there shows a death.
#pragma once

#include "ps_core/control/scheduler/membership.h"
#include "ps_core/control/scheduler/takeover.h"

namespace bps {

class Deputy final : Receiver {
 public:
  struct Options {
    ControlAddress first_scheduler;
    std::string listen_address;
    // The *signpost*: the first scheduler's port, on this host. After a takeover the deputy listens
    // there too if it can, and sends newcomers who know only that port on to the successor.
    std::string signpost_address;
    std::string process;
    Timeouts timeouts;
  };

  explicit Deputy(Options options);  // Starts to listen.

  const std::string& address() const { return address_; }
  const std::shared_ptr<SharedJobRecord>& record() const { return record_; }
  Channel& channel() { return channel_; }
  // Call it before each Channel::poll(). Returns for how many seconds that may sleep.
  double do_due_work();
  // Whether it has ended the job, and some members have yet to hear that.
  bool is_telling_the_end() const;

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void on_first_message(Link& link, Control type, Reader& reader);
  void on_arrival(Link& link, Reader& reader);
  void on_roll_call(Link& link, Reader& reader);
  Arrivals::iterator arrival_at(const Link& link);

  void direct_arrivals();
  void yield_to(const std::string& scheduler);
  void act();
  void put_up_signpost();

  Options options_;
  std::shared_ptr<SharedJobRecord> record_ = std::make_shared<SharedJobRecord>();
  Channel channel_;
  std::string address_;
  bool has_signpost_ = false;
  double next_signpost_attempt_ = 0;
  Arrivals arrivals_;
  double waiting_since_ = 0;  // Since when the arrivals have waited for its own process to come.
  std::unique_ptr<Takeover> takeover_;
  std::unique_ptr<Membership> membership_;
};

}  // namespace bps

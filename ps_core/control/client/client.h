// A member's *line*: its link to the scheduler, for one generation. The client connects, retries
// and sends heartbeats. When the scheduler is lost, it finds the successor, and its user notices
// nothing. The member's control thread owns it.
#pragma once

#include <functional>

#include "ps_core/control/briefing.h"
#include "ps_core/control/client/search.h"
#include "ps_core/control/job_record.h"

namespace bps {

class ControlClient final : Receiver {
 public:
  using Handler = std::function<void(Control, Reader&)>;

  struct Options {
    ControlAddress address;  // Of the job's first scheduler.
    std::string name;        // What messages call that one.
    Timeouts timeouts;
    std::string deputy = {};  // Where this process's deputy listens, if it has one.
    std::shared_ptr<SharedJobRecord> record = std::make_shared<SharedJobRecord>();
  };

  // The message `first` begins each attempt to connect. `handler` gets every message but aborts and
  // those that keep the line up.
  ControlClient(Options options, Control first_type, Writer first, Handler handler);

  // Exchanges messages for a short while. Throws the Failure that ends the job.
  void poll();
  // All of poll() but the exchange. Returns for how many seconds that may sleep.
  double do_due_work();
  void wake() const { channel_.poller.wake(); }  // The only call that other threads may make.

  template <typename... T>
  void send(Control type, const T&... fields) {
    send_fields(type, Writer(fields...));
  }
  void send(const Failure& failure) {
    send(Control::kAbort, failure.cause(), std::string(failure.what()));
  }
  // The handler must call this for kRosterEnd. It does not get the briefing's other messages.
  Briefing accept_briefing(Reader& end, const JobConfig& config);
  bool connected() const { return link_ != nullptr; }
  void close();

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void on_control(Control type, const Buffer& payload);
  void on_heartbeat(Reader& reader);
  void on_gathering(uint32_t news_there);
  bool remember(Control type, const Buffer& payload);
  void send_fields(Control type, const Writer& fields);

  void dial(const std::string& address);
  void hang_up();
  void keep_connecting(double time);
  void keep_searching(Search& search);
  bool leave_with_other_line();
  bool release_if_superseded();
  void lose_scheduler(const std::string& what_happened, bool was_silent);
  std::string scheduler_name() const;

  Options options_;
  SharedJobRecord& record_ = *options_.record;
  Channel channel_;
  Control first_type_;
  Writer first_;
  Handler handler_;
  std::exception_ptr error_;  // From a callback, for poll() to throw.

  std::shared_ptr<Link> link_;
  std::string address_;       // Where `link_` leads. It is empty for the job's first scheduler.
  bool is_answered_ = false;  // Whether `link_` has brought anything.
  double last_heard_ = 0;     // The time of the dial, until something arrives.
  double next_heartbeat_ = 0;
  double scheduler_time_ = 0;  // As its last heartbeat gave it.

  // Until it has reached its job, a process knows no successor, and so keeps trying.
  bool has_job_;
  std::string last_error_ = "it does not answer";
  double began_;
  double next_attempt_ = 0;
  double next_reminder_;  // In seconds of waiting.

  std::optional<Search> search_;
  Standing standing_;
  uint64_t own_roster_ = 0;
  BriefingReader briefing_;
  // What a successor must hear again, since the lost scheduler may not have acted on it.
  std::vector<std::pair<Control, Writer>> lasting_;
};

// Fails a job that has not started yet, on behalf of a worker whose ranks died before they
// registered. Waits for about `timeout` seconds at most.
void report_early_failure(const ControlAddress& address, const std::string& message,
                          double timeout);

}  // namespace bps

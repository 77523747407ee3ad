// A member's link to the scheduler. The client connects, retries, sends heartbeats, and notices
// when the scheduler is lost. The member's control thread owns it.
#pragma once

#include <functional>

#include "ps_core/control/channel.h"

namespace bps {

class ControlClient final : Receiver {
 public:
  using Handler = std::function<void(Control, Reader&)>;

  // `name` is what messages call the scheduler. The message `first` is sent at each attempt to
  // connect. `handler` gets every message but heartbeats and aborts.
  ControlClient(ControlAddress address, std::string name, const Timeouts& timeouts,
                Control first_type, Writer first, Handler handler);

  // Exchanges messages for a short while. Throws the Failure that ends the job.
  void poll();
  void wake() const { channel_.poller.wake(); }  // The only call that other threads may make.

  template <typename... T>
  void send(const T&... message) {
    if (link_ != nullptr) channel_.send(*link_, message...);
  }
  bool connected() const { return link_ != nullptr; }
  void close();

 private:
  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  void keep_connecting(double time);

  Channel channel_;
  ControlAddress address_;
  std::string name_;
  Timeouts timeouts_;
  Control first_type_;
  Writer first_;
  Handler handler_;

  std::shared_ptr<Link> link_;
  bool answered_ = false;
  std::string last_error_ = "it does not answer";
  double began_;
  double next_attempt_ = 0;
  double next_reminder_;  // In seconds of waiting.
  double next_heartbeat_ = 0;
  double last_heard_ = 0;
};

// Fails a job that has not started yet, on behalf of a worker whose ranks died before they
// registered. Waits for about `timeout` seconds at most.
void report_early_failure(const ControlAddress& address, const std::string& message,
                          double timeout);

}  // namespace bps

#include "ps_core/control/client/client.h"

#include <algorithm>

#include "ps_core/text.h"
#include "ps_core/thread.h"
#include "transports/guard.h"
#include "transports/log.h"

namespace bps {
namespace {

constexpr double kFirstReminderSeconds = 10;

}  // namespace

ControlClient::ControlClient(ControlAddress address, std::string name, const Timeouts& timeouts,
                             Control first_type, Writer first, Handler handler)
    : channel_(address, *this, timeouts.peer),
      address_(std::move(address)),
      name_(std::move(name)),
      timeouts_(timeouts),
      first_type_(first_type),
      first_(std::move(first)),
      handler_(std::move(handler)),
      began_(now()),
      next_reminder_(std::min(kFirstReminderSeconds, timeouts.reminder())) {}

void ControlClient::poll() {
  const double time = now();
  if (!answered_) keep_connecting(time);
  if (link_ != nullptr && time >= next_heartbeat_) {
    next_heartbeat_ = time + timeouts_.heartbeat();
    send(Control::kHeartbeat);
  }
  channel_.poll(link_ == nullptr ? next_attempt_ - time : std::min(next_heartbeat_ - time, 0.25));
  if (!answered_) return;
  if (const double silent = awake_since(last_heard_); silent > timeouts_.peer) {
    throw Failure(Cause::kPeerLost,
                  name_ + " stopped answering " + seconds_text(silent) +
                      " ago. Check that host and the network, or raise BYTEPS_TIMEOUT.");
  }
}

void ControlClient::keep_connecting(double time) {
  const double waited = awake_since(began_);
  const auto problem = [&] {
    return "Cannot reach " + name_ + " after " + seconds_text(waited) + ": " + last_error_;
  };
  if (waited > timeouts_.start) {
    throw Failure(Cause::kPeerLost,
                  problem() + ". Check that it runs, or raise BYTEPS_START_TIMEOUT.");
  }
  if (waited > next_reminder_) {
    next_reminder_ = waited + timeouts_.reminder();
    log(Level::kWarning, problem() + ". Still trying.");
  }
  if (link_ != nullptr || time < next_attempt_) return;
  link_ = channel_.van->connect(address_.address);
  Channel::send_payload(*link_, first_type_, first_.finish(channel_.pool));
  next_heartbeat_ = 0;
}

void ControlClient::on_message(Link& link, const Label& label, Buffer payload) {
  Reader reader(std::move(payload));
  try {
    if (type_of(label) == Control::kAbort) throw read_failure(reader);
    if (type_of(label) != Control::kHeartbeat) handler_(type_of(label), reader);
    answered_ = true;
    last_heard_ = now();
  } catch (const Garbled& error) {
    link.close();
    on_closed(link, error.what());
  }
}

void ControlClient::on_closed(Link& /*link*/, const std::string& reason) {
  link_.reset();
  if (answered_) {
    throw Failure(Cause::kPeerLost, name_ + " is gone: " + reason +
                                        ". It crashed, was killed or is cut off; check its log.");
  }
  if (reason == kOtherKey) {
    throw Failure(Cause::kConfig,
                  "This role was turned away by " + name_ + ": " + reason + ". " + kShareTheKey);
  }
  last_error_ = reason;
  next_attempt_ = now() + std::clamp((now() - began_) / 10, 0.01, 0.5);
}

void ControlClient::close() {
  if (link_ != nullptr) std::exchange(link_, nullptr)->close();
}

void report_early_failure(const ControlAddress& address, const std::string& message,
                          double timeout) {
  ControlClient client(address, "the scheduler", {timeout, timeout, 0, 0}, Control::kAbort,
                       Writer(Cause::kPeerLost, message),
                       [](Control, Reader&) { throw Garbled(); });
  try {
    for (;;) client.poll();
  } catch (const Failure&) {
    return;  // The scheduler has answered or stayed silent. Nothing is left to do.
  }
}

}  // namespace bps

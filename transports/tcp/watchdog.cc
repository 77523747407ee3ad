#include "transports/tcp/watchdog.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

namespace bps::tcp {
namespace {

// TCP doubles its pauses between attempts, and would long outlast an outage. So a connection ends
// after this much silence, plus four round trips.
constexpr double kSilenceSeconds = 1;
constexpr double kStalledRecordSeconds = 2;

}  // namespace

bool Watchdog::check(const Fd& socket, bool is_inside_record, double seconds) {
  const bool is_delivering = check_delivery(socket, seconds);
  watches_record_ = is_inside_record;
  check_record(socket, seconds);
  return is_delivering || watches_record_;
}

// Returns whether the peer's host has yet to acknowledge something.
// TCP_USER_TIMEOUT would do this, but it also ends a connection whose peer answers that its buffer
// is full, as happens while a whole job is suspended.
bool Watchdog::check_delivery(const Fd& socket, double seconds) {
  if (is_delivered_) return false;
  tcp_info info{};
  socklen_t length = sizeof info;
  int unacknowledged = 0;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  ioctl(socket.get(), SIOCOUTQ, &unacknowledged);
  const uint64_t acknowledged = bytes_written_ - static_cast<uint64_t>(unacknowledged);
  const bool has_moved = std::exchange(bytes_acknowledged_, acknowledged) != acknowledged;
  const bool is_unanswered = info.tcpi_retransmits != 0 || info.tcpi_probes != 0;
  silence_ = is_unanswered && !has_moved ? silence_ + seconds : 0;
  has_timed_out_ |= silence_ >= kSilenceSeconds + 4e-6 * info.tcpi_rtt;
  is_delivered_ = unacknowledged == 0 && info.tcpi_state != TCP_SYN_SENT;
  return !is_delivered_;
}

// TLS checks a record only when it is whole. If its length was changed on the way, the rest may
// never come.
void Watchdog::check_record(const Fd& socket, double seconds) {
  int unread = 0;
  if (watches_record_) ioctl(socket.get(), SIOCINQ, &unread);
  const uint64_t arrived = bytes_read_ + static_cast<uint64_t>(unread);
  const bool has_moved = std::exchange(bytes_arrived_, arrived) != arrived;
  record_stalled_ = watches_record_ && !has_moved ? record_stalled_ + seconds : 0;
  has_timed_out_ |= record_stalled_ >= kStalledRecordSeconds;
}

}  // namespace bps::tcp

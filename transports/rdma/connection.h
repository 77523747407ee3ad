// One link of the RDMA van. It sets the link's paths up, keeps both ends polling where the device
// needs that, and ends the link. The van's thread owns it.
//
// All of that goes over a TCP link beside the paths, which carries no payload. The TCP link also
// tells at once when the peer dies, which no RDMA device does.
#pragma once

#include <chrono>

#include "transports/rdma/stream.h"
#include "transports/wire.h"

namespace bps::rdma {

using Clock = std::chrono::steady_clock;

class Connection;

// What the connections of one van have in common.
struct Shared {
  VanContext context;
  std::unique_ptr<Van> tcp_van;
  std::unique_ptr<Hub> hub;
  std::vector<std::shared_ptr<Connection>> due;  // They have something to deliver or to send.
};

class Connection final : public Link {
 public:
  // What the thread must do for this link while it has nothing else to do.
  enum class Need : uint8_t { kNothing, kWatching, kPolling };

  Connection(Shared& shared, uint32_t id, std::shared_ptr<Link> tcp_link);

  void send(const Label& label, Buffer payload) override;
  void close() override;

  uint32_t id() const { return key_.id; }
  const Link* tcp_link() const { return tcp_link_.get(); }
  bool gone() const { return state_ == State::kGone; }
  void send_hello();  // The connecting end's first step.
  void abandon();     // Ends the link at once, without telling the peer why.

  // These only record the event, and put the connection on the `due` list.
  void on_tcp_message(const Label& label, Buffer payload);
  void on_tcp_closed(const std::string& reason);
  void on_packet(const PacketHeader& header, const Buffer& records);
  void on_landed(const Landing& landing);
  void on_path_failed(size_t path, const std::string& reason);

  bool deliver();  // Returns true if it called the receiver.
  Stream::Turn transmit(Clock::time_point now);
  // Checks the link's timeout before the thread sleeps. The thread has been awake or briefly asleep
  // for `elapsed` since the last call. The peer may stop polling once this end has been silent for
  // `pause`.
  Need review(Clock::time_point now, Clock::duration elapsed, Clock::duration pause);

  bool starved = false;  // The van sets this while the link waits for registered memory.

 private:
  enum class State : uint8_t { kNew, kHelloSent, kProposed, kOpen, kLeaving, kGone };
  // The messages on the TCP link, with their fields. The connecting end sends kHello and kConfirm.
  enum class Signal : uint8_t {
    kHello,     // LinkKey, LinkEnd
    kProposal,  // LinkKey, paths
    kConfirm,   // The paths' addresses
    kWake,      // Asks the peer to poll until a kRest.
    kRest,      // The number of posts so far. None follows without a kWake.
    kRested,    // The same number, once that many have arrived.
    kGoodbye,   // The number of posts so far, and the reason if the link has failed.
  };
  // The link ends for `reason` once that many posts have arrived.
  struct Ending {
    uint64_t after_arrivals;
    std::string reason;
  };

  template <typename... T>
  void signal(Signal type, const T&... fields);
  void on_signal(Signal type, Reader& reader);
  void on_hello(Reader& reader);
  void on_proposal(Reader& reader);
  void on_confirm(Reader& reader);
  LinkEnd own_end() const;
  void schedule();
  void fail(const std::string& reason);
  void leave(const std::string& reason);
  std::string silence_problem() const;

  Shared& shared_;
  LinkKey key_;
  LinkKey peer_key_;
  std::shared_ptr<Link> tcp_link_;
  std::unique_ptr<Stream> stream_;  // Null once the link is gone.
  std::vector<std::string> path_names_;
  State state_ = State::kNew;
  bool scheduled_ = false;
  std::optional<Ending> ending_;
  bool tcp_closed_ = false;
  Clock::duration stalled_{};  // How long the link has waited with no sign of the peer.

  // These matter only on devices where both ends must poll.
  bool peer_polls_ = false;
  Clock::time_point last_post_;
  uint64_t confirmed_ = 0;
  bool peer_sends_ = false;
  std::optional<uint64_t> rest_after_;
};

}  // namespace bps::rdma

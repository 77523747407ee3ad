// The life of one link: setting its paths up, keeping both ends polling, and its end.
//
// All of that goes over a TCP line beside the paths, which carries no payload. The line also tells
// at once when the peer dies, which no RDMA device does.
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
  std::unique_ptr<Van> lines;
  std::unique_ptr<Hub> hub;
  std::vector<std::shared_ptr<Connection>> due;  // They have something to deliver or to send.
};

class Connection final : public Link {
 public:
  // What the thread must do for this link while it has nothing else to do.
  enum class Need : uint8_t { kNothing, kWatching, kPolling };

  Connection(Shared& shared, uint32_t id, std::shared_ptr<Link> line);

  void send(const Label& label, Buffer payload) override;
  void close() override;

  uint32_t id() const { return id_; }
  const Link* line() const { return line_.get(); }
  bool gone() const { return state_ == State::kGone; }
  void greet();    // The connecting end's first step.
  void abandon();  // Ends it at once, and without a word.

  // These only take note, and make the connection due.
  void on_line_message(const Label& label, Buffer payload);
  void on_line_closed(const std::string& reason);
  void on_packet(const PacketHeader& header, const Buffer& records);
  void on_landed(uint32_t ticket, Buffer buffer);
  void on_path_failed(size_t path, const std::string& reason);

  bool deliver();  // True if it called the receiver.
  Stream::Turn transmit(Clock::time_point now);
  // For a thread that is about to sleep. It has been awake or napping for `elapsed` since the last
  // call. A peer may stop polling once this end has been silent for `pause`.
  Need review(Clock::time_point now, Clock::duration elapsed, Clock::duration pause);

  bool starved = false;  // For the van's own use.

 private:
  enum class State : uint8_t { kNew, kGreeted, kOffered, kOpen, kLeaving, kGone };
  // Fields follow each name. The connecting end sends kHello and kConfirm.
  enum class Signal : uint8_t {
    kHello,    // Link id, ports
    kOffer,    // Link id, paths
    kConfirm,  // The paths' addresses
    kWake,     // Poll until further notice.
    kRest,     // That many posts were made, and none follows without a kWake.
    kRested,   // That many have arrived.
    kGoodbye,  // That many posts were made, and why the link ends, if it failed.
  };
  struct Ending {
    uint64_t after_arrivals;
    std::string reason;
  };

  template <typename... T>
  void signal(Signal type, const T&... fields);
  void on_signal(Signal type, Reader& reader);
  void on_hello(Reader& reader);
  void on_offer(Reader& reader);
  void on_confirm(Reader& reader);
  void schedule();
  void fail(const std::string& reason);
  void leave(uint64_t posted, const std::string& reason);
  std::string silence_problem() const;

  Shared& shared_;
  uint32_t id_;
  uint32_t peer_id_ = 0;
  std::shared_ptr<Link> line_;
  std::unique_ptr<Stream> stream_;  // Until it is gone.
  std::vector<std::string> path_names_;
  State state_ = State::kNew;
  bool scheduled_ = false;
  std::optional<Ending> ending_;
  bool line_closed_ = false;
  Clock::duration stalled_{};

  // Where both ends must poll.
  bool peer_polls_ = false;
  Clock::time_point last_post_;
  uint64_t confirmed_ = 0;
  bool peer_sends_ = false;
  std::optional<uint64_t> rest_after_;
};

}  // namespace bps::rdma

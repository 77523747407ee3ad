// A rank's links to the holders, with their queues and windows. The client's thread owns it.
//
// Each link has four queues, each in its own order and with its own window. Votes pass
// everything, and reads have a queue of their own because they may be parked. *Late* writes, which
// go to the copies that are not primaries, leave only while no other write is under way. So they
// use the rank's uplink while its next lookup uses the downlink.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>

#include "ps_core/member.h"
#include "ps_core/tables/call.h"
#include "ps_core/tables/window_meter.h"
#include "ps_core/telemetry/traffic.h"
#include "ps_core/van_pair.h"

namespace bps {

// Who a rank is to the holders.
struct SenderIdentity {
  uint64_t generation = 0;
  uint32_t rank = 0;
  std::string host;
  TableTraffic* traffic = nullptr;  // Where its bytes are counted.
};

class Sender final : Receiver {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void on_done(TableCall& call) = 0;
    virtual void on_room(uint32_t holder, size_t bytes) = 0;
    // The holder's calls wait until it is announced as lost.
    virtual void on_unreachable(const std::string& process, const std::string& reason) = 0;
  };

  Sender(Owner& owner, Poller& poller, const VanOptions& options, SenderIdentity identity);

  // The threads of a new process become the next holders.
  void on_news(const HolderNews& news);
  void start(const std::shared_ptr<TableCall>& call);
  // Makes the late writes so far ordinary ones: those of one table, or all.
  void hurry(std::optional<uint64_t> table = std::nullopt);
  void poll();  // Sends what the windows allow, and waits a while for replies.

 private:
  enum Queue : uint8_t { kVotes, kWrites, kReads, kLateWrites };
  static constexpr std::array kQueues{kVotes, kWrites, kReads, kLateWrites};
  struct Waiting {
    std::shared_ptr<TableCall> call;
    CallCursor cursor;
  };
  struct Peer {
    std::string process;
    std::string address;
    bool is_local = false;
    bool is_lost = false;
    bool is_reported = false;
    std::shared_ptr<Link> link = nullptr;
    // By key. Another rank may have dropped a table, so each new spec of a key opens it again.
    std::map<uint64_t, std::weak_ptr<const TableSpec>> open_tables = {};
    std::array<std::deque<Waiting>, kQueues.size()> queues = {};
    std::array<size_t, kQueues.size()> in_flight = {};  // Bytes, by queue.
    size_t unanswered = 0;
    double last_heard = 0;
  };
  struct Sent {
    std::shared_ptr<TableCall> call;
    CallPart part;
    uint32_t holder;
    Queue queue;
    double at;
  };

  void on_message(Link& link, const Label& label, Buffer payload) override;
  void on_closed(Link& link, const std::string& reason) override;
  static Queue queue_of(const TableCall& call);
  bool has_room(const Peer& peer, Queue queue) const;
  void pump();
  bool send_next(uint32_t holder, Queue queue);
  void connect(uint32_t holder);
  void settle(const Sent& sent);
  void finish_one(TableCall& call);
  void lose(uint32_t holder);
  void watch_silence();

  Owner& owner_;
  const SenderIdentity identity_;
  const double timeout_;
  Pool pool_;
  VanPair vans_;
  std::vector<Peer> peers_;                         // By holder.
  std::unordered_map<uint64_t, Sent> sent_;         // By the request's id.
  uint64_t next_id_ = 1;                            // A ping has the id 0.
  std::array<size_t, kQueues.size()> in_flight_{};  // Bytes to all holders, by queue.
  std::array<size_t, kQueues.size()> waiting_{};    // Cursors in all holders' queues.
  std::array<uint32_t, kQueues.size()> turn_{};     // The holder that is served next.
  WindowMeter meter_;
  double next_ping_ = 0;
};

}  // namespace bps

// Ordered messages over the unordered paths of one link. The van's thread owns it.
//
// Records travel in numbered packets, and a sender may have only so many unread: its credit. A
// small message is one record. A large one is announced in a record, and written into memory that
// the receiver grants in a record of its own. grants.h says when it does.
#pragma once

#include <deque>
#include <map>

#include "transports/rdma/grants.h"

namespace bps::rdma {

constexpr size_t kMaxPaths = 1 + kMaxPairs;

// What a packet must carry to get into one end of a link. Anybody on a fabric may send packets to
// libfabric's endpoints, so the secret is random, and reaches the peer only over TCP.
struct LinkKey {
  uint32_t id = 0;
  uint64_t secret = 0;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.id, self.secret);
  }
};

struct PacketHeader {
  uint32_t link;          // The receiver's id of the link.
  uint32_t sequence;      // Counts the packets that use credit.
  uint32_t acknowledged;  // How many such packets the sender has read.
  uint32_t uses_credit;   // Zero for a bare acknowledgement.
  uint64_t secret = 0;    // The receiver's.
};

class Stream {
 public:
  // What transmit() achieved. A starved stream has run out of registered memory.
  enum class Turn : uint8_t { kDone, kStarved, kStarvedAfterProgress };

  // The receiver's callbacks get `link`.
  Stream(Hub& hub, const VanContext& context, Link& link, uint32_t id);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // The first path carries the packets, and the others the writes. So no grant waits behind a
  // write.
  Path& add_path(size_t rail);
  Path& path(size_t index) { return *paths_[index].path; }
  size_t paths() const { return paths_.size(); }
  // Lets packets leave. The end with `probes` sends its first packets one on each path. The other
  // end sends nothing until it has all of them. So if a link works, each of its paths has been
  // tried.
  void start(LinkKey peer, bool probes);
  bool proven() const { return started_ && (probes_ || has_all_probes_); }

  void queue(const Label& label, Buffer payload);
  Turn transmit();
  void drop_messages();  // Also stops the stream. What was posted still leaves.
  void drop_paths();
  // After drop_messages(): whether the paths keep somebody waiting for a tensor.
  bool holds_tensors() const;

  void on_packet(const PacketHeader& header, const Buffer& records);  // May throw Garbled.
  void on_landed(const Landing& landing);
  // Returns false if the next message has not arrived in full.
  bool deliver_next();

  // Packets and writes, as the two ends count them.
  uint64_t posted() const { return posted_; }
  uint64_t arrived() const { return arrived_; }
  bool idle() const;

 private:
  // The sender of a kRequest had no grant for it.
  enum Kind : uint32_t { kMessage, kAnnouncement, kRequest, kGrant };
  struct Record {
    Kind kind;
    uint32_t size;
    Label body;  // A label, or a Grant. A small message's bytes follow.
  };
  struct Outgoing {
    Record record;
    Buffer bytes;  // Only of a small message.
  };
  struct OnRail {
    std::unique_ptr<Path> path;
    size_t rail;
    bool has_tensors = false;  // A tensor has been posted on it since it was last idle.
  };

  bool write_granted();
  bool send_packets();
  size_t fill(const Buffer& packet);
  void post(size_t path, Buffer data, const std::optional<Target>& target);
  void read_records(const Buffer& records);
  void on_announced(const Record& record);
  void abandon_landing(uint32_t id);

  Hub& hub_;
  Pool& pool_;
  Receiver& receiver_;
  Link& link_;
  uint32_t id_;
  LinkKey peer_;
  std::vector<OnRail> paths_;
  bool started_ = false;
  bool probes_ = false;
  bool has_all_probes_ = false;
  size_t probes_owed_ = 0;
  uint64_t posted_ = 0;
  uint64_t arrived_ = 0;

  uint32_t next_to_send_ = 0;
  uint32_t acknowledged_ = 0;
  std::deque<Outgoing> outbox_;
  std::deque<Buffer> unwritten_;
  std::deque<Grant> unused_grants_;  // The peer's.

  uint32_t next_to_read_ = 0;
  uint32_t last_acknowledgement_ = 0;
  std::map<uint32_t, Buffer> early_;  // Packets that overtook others.
  std::deque<Incoming> inbox_;
  Grants grants_;
  std::vector<uint32_t> abandoned_;  // Landings that are safe to close once the paths are gone.
};

}  // namespace bps::rdma

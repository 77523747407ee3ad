// The job with one set of ranks, from its roster until all have finished or one is lost. Servers
// come and go within it.
#pragma once

#include <map>
#include <set>

#include "ps_core/control/stall_desk.h"

namespace bps {

class Generation {
 public:
  struct Loss {
    std::shared_ptr<Peer> peer;
    std::string cause;
  };

  Generation(Peers roster, uint32_t number);  // Sends the roster.

  const Peers& roster() const { return roster_; }
  bool is_running() const { return is_running_; }
  bool is_over() const { return done_ == ranks_; }

  // Returns whom the job has to do without, if anybody. May throw Garbled, or the job's Failure.
  std::optional<Loss> on_message(Peer& peer, Control type, Reader& reader);
  void vacate(Peer& server);  // It is gone.
  // False if no seat is vacant. Throws a Failure if the server fits none of those that are.
  bool seat(const std::shared_ptr<Peer>& server);
  void warn(const std::string& text) const;  // Once for the job.
  void announce_newcomers();

 private:
  // Two members whose link has broken. Whichever of them is dead will not answer a probe.
  struct Dispute {
    std::shared_ptr<Peer> reporter;
    std::shared_ptr<Peer> accused;
    BrokenLink link;
    int answers = 0;
  };

  uint32_t seat_of(const Peer& peer) const;
  void send_roster(const Peers& receivers) const;
  template <typename... T>
  void tell_ranks(const T&... message) const {
    for (size_t rank = 0; rank < ranks_; ++rank) roster_[rank]->send(message...);
  }
  void on_ready(Peer& peer);
  void start_if_ready();
  void on_done(Peer& peer, bool& how);
  void on_record(const Peer& rank, const std::string& folder);
  void on_broken_link(Peer& reporter, BrokenLink link);
  std::tuple<bool, bool, uint32_t, uint32_t> blame(const Peer& peer) const;
  std::optional<Loss> on_probe_answer(uint64_t number);

  Peers roster_;
  uint32_t number_;
  uint64_t job_;
  size_t ranks_;
  StallDesk stalls_{roster_, ranks_};
  size_t unready_ = 0;
  size_t done_ = 0;
  bool is_running_ = false;
  bool has_newcomers_ = false;
  uint16_t epoch_ = 0;
  std::map<uint64_t, Dispute> disputes_;
  uint64_t next_dispute_ = 0;
  std::set<int32_t> recording_;  // While any rank records, the servers do,
  std::string folder_;           // in the first one's folder.
};

}  // namespace bps

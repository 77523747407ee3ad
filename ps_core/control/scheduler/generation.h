// The scheduler's view of one generation: the job with one fixed set of ranks. It lasts from the
// roster until all ranks have finished or suspended, or one is lost. Servers may be lost and
// replaced within it. The scheduler's thread owns it.
#pragma once

#include <map>
#include <set>

#include "ps_core/control/scheduler/stall_coordinator.h"
#include "ps_core/control/scheduler/takeover.h"

namespace bps {

class Generation {
 public:
  struct Loss {
    std::shared_ptr<Peer> peer;
    std::string cause;
  };

  Generation(Peers roster, uint32_t number);  // Briefs every member.
  // Goes on with a lost scheduler's generation, and sends each member what it has missed.
  Generation(Peers roster, const Takeover& takeover);

  const Peers& roster() const { return roster_; }
  uint64_t id() const { return job_; }
  template <typename... T>
  void tell_ranks(const T&... message) const {
    for (size_t rank = 0; rank < ranks_; ++rank) roster_[rank]->send(message...);
  }
  bool is_running() const { return is_running_; }
  bool is_over() const { return done_ == ranks_; }

  // Returns the member that the job must drop, if any. May throw Garbled, or the Failure that ends
  // the job.
  std::optional<Loss> on_message(Peer& peer, Control type, Reader& reader);
  void on_server_lost(Peer& server);
  // Gives `server` the roster index of a lost one, or returns false if none is lost. Throws a
  // Failure if `server` has too few I/O threads for every lost one.
  bool replace_lost_server(const std::shared_ptr<Peer>& server);
  void warn_user(const std::string& text) const;  // Rank 0 logs it, so it shows once.
  void announce_newcomers();

 private:
  // The two ends of a broken link, which the scheduler has probed. A dead end does not answer, and
  // is dropped by its timeout. If both answer, drop_priority() decides.
  struct LinkProbe {
    std::shared_ptr<Peer> reporter;
    std::shared_ptr<Peer> unreachable;
    BrokenLink link;
    int answers = 0;
  };

  uint32_t roster_index_of(const Peer& peer) const { return peer.member.roster_index(ranks_); }
  void brief(const Peers& receivers) const;
  void on_ready(Peer& peer);
  void start_if_ready();
  void on_done(Peer& peer, bool& finished_or_suspended);
  void on_record(const Peer& rank, const std::string& folder);
  void on_broken_link(Peer& reporter, BrokenLink link);
  std::tuple<bool, bool, uint32_t, uint32_t> drop_priority(const Peer& peer) const;
  std::optional<Loss> on_probe_answer(uint64_t number);

  Peers roster_;
  uint32_t number_;
  uint64_t job_;
  size_t ranks_;
  StallCoordinator stalls_{roster_, ranks_};
  size_t unready_ = 0;  // Members that have yet to send kReady.
  size_t done_ = 0;     // Ranks that have finished or suspended.
  bool is_running_ = false;
  bool has_newcomers_ = false;
  uint16_t server_version_ = 0;  // How many servers have been replaced.
  std::map<uint64_t, LinkProbe> link_probes_;
  uint64_t next_probe_ = 0;
  // While any rank records, the servers record too, in the folder of the rank that began.
  std::set<int32_t> recording_ranks_;
  std::string folder_;
};

}  // namespace bps

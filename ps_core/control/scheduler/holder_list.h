// The processes that can hold tables in one generation. The scheduler's thread owns it.
//
// Nothing happens until a rank wants a table. Then every server is asked to start its holders, also
// one that stands by, and so is every rank in a job without servers. All ranks hear of these in the
// same order, and later of each one that comes, leaves or is lost. Where the shards go is theirs to
// decide.
#pragma once

#include "ps_core/control/scheduler/generation.h"

namespace bps {

class HolderList {
 public:
  explicit HolderList(bool shared_memory) : shared_memory_(shared_memory) {}

  void want() { is_wanted_ = true; }
  // Goes on from a lost scheduler's news. Without `in_generation`, that generation has ended.
  void take_over(const Takeover& takeover, const Arrivals& arrivals, bool in_generation);
  void on_answer(const Peer& peer, Reader& reader);
  // Asks the members that have yet to be asked, and tells the ranks what has changed.
  void update(const Generation& generation, const Peers& waiting);
  void end_generation();
  std::shared_ptr<Peer> find(const std::string& process) const;  // Null if it is not listed.

 private:
  struct Entry {
    std::shared_ptr<Peer> peer;
    HolderNews news = {};  // It has no address until the peer answers.
    bool is_told = false;
  };

  HolderNews news_of(const Member& member, HolderNews::State state,
                     std::vector<EndpointAddress> addresses) const;
  void ask(const std::shared_ptr<Peer>& peer, uint64_t generation);

  bool shared_memory_;
  uint64_t generation_ = 0;
  bool is_wanted_ = false;
  bool ranks_hold_ = false;  // It stays set, since ranks keep their rows when servers come.
  bool is_first_list_sent_ = false;
  std::map<const Peer*, Entry> entries_;
};

}  // namespace bps

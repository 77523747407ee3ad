// Sorts registered ranks into workers, checks them against DMLC_NUM_WORKER, and gives them their
// numbers. The scheduler's thread makes one for each attempt at a roster.
#pragma once

#include <map>
#include <vector>

#include "ps_core/member.h"

namespace bps {

// Orders members by their hosts' names.
bool by_location(const Member& a, const Member& b);

class Admission {
 public:
  explicit Admission(uint32_t workers) : wanted_(workers) {}

  // Whether the rank belongs to a worker that is admitted already, or one more worker is wanted.
  bool has_room(const Member& member) const;
  // Keeps a pointer to `member`. Throws a Failure that names the variable at fault.
  void admit(Member& member);
  // These two name the workers and ranks for a message.
  std::vector<std::string> absent() const;
  std::vector<std::string> here() const;
  void assign_ranks();  // Call it once nobody is absent.

 private:
  // A worker's ranks, by local rank. An entry is null until that rank is admitted.
  using Worker = std::vector<Member*>;
  using Key = std::pair<int32_t, std::string>;

  static Key key_of(const Member& member);
  Worker& worker_of(const Member& member);
  void assign_worker_ids();

  uint32_t wanted_;
  std::vector<Worker> workers_;
  std::map<Key, size_t> indices_;
};

}  // namespace bps

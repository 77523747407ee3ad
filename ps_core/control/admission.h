// Checks that ranks make up the given number of workers, and hands out their numbers.
#pragma once

#include <map>
#include <vector>

#include "ps_core/member.h"

namespace bps {

bool by_place(const Member& a, const Member& b);

class Admission {
 public:
  explicit Admission(uint32_t workers) : wanted_(workers) {}

  bool has_room(const Member& member) const;
  // Keeps the pointer. Throws a Failure that names the variable at fault.
  void admit(Member& member);
  std::vector<std::string> absent() const;
  std::vector<std::string> here() const;
  void assign_ranks();  // Once nobody is absent.

 private:
  using Worker = std::vector<Member*>;  // Its ranks, by local rank. Null until they come.
  using Key = std::pair<int32_t, std::string>;

  static Key key_of(const Member& member);
  Worker& worker_of(const Member& member);
  void assign_worker_ids();

  uint32_t wanted_;
  std::vector<Worker> workers_;
  std::map<Key, size_t> indices_;
};

}  // namespace bps

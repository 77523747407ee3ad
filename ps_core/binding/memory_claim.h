// MemoryClaim: keeps two operations in flight from using the same memory, unless both only read it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>

namespace bps {

class Node;

// One operation's use of a range of the caller's memory, for as long as this object lives.
//
// A claim lasts until the caller has waited for the operation, even if the operation ends sooner.
// So a conflict does not depend on timing: it is found in every run and on every rank.
//
// Any Python thread may make or destroy a claim. The GIL guards all of them.
class MemoryClaim {
 public:
  struct Use {
    // Claims of different nodes never conflict, because an earlier node's operations have ended.
    const Node* node;
    std::string name;
    uintptr_t address;
    size_t size;  // Above 0.
    bool writes;
    // Set for a broadcast. Broadcasts from the same root may share memory, as tied weights do,
    // because they write the same values.
    std::optional<int32_t> root;
  };

  // Throws a Failure that names both operations, if another claim conflicts with this one.
  explicit MemoryClaim(Use use);
  MemoryClaim(const MemoryClaim&) = delete;
  MemoryClaim& operator=(const MemoryClaim&) = delete;
  ~MemoryClaim();

 private:
  // Claims are sorted by the number of bits in their size, and then by their address. A claim whose
  // size has b bits can cover an address only if it starts less than 2^b bytes before it.
  using Index = std::multimap<std::tuple<int, uintptr_t>, const Use*>;

  static Index& index_of(bool writers);
  void check_against(const Index& others) const;

  Use use_;
  Index::iterator entry_;
};

}  // namespace bps

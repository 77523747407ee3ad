#include "ps_core/binding/memory_claim.h"

#include <algorithm>

#include "ps_core/failure.h"
#include "ps_core/text.h"

namespace bps {

MemoryClaim::MemoryClaim(Use use) : use_(std::move(use)) {
  check_against(index_of(true));
  if (use_.writes) check_against(index_of(false));
  const int bits = 64 - __builtin_clzll(use_.size);
  entry_ = index_of(use_.writes).emplace(std::tuple(bits, use_.address), &use_);
}

MemoryClaim::~MemoryClaim() { index_of(use_.writes).erase(entry_); }

MemoryClaim::Index& MemoryClaim::index_of(bool writers) {
  static Index of_writers;
  static Index of_readers;
  return writers ? of_writers : of_readers;
}

void MemoryClaim::check_against(const Index& others) const {
  for (auto first = others.begin(); first != others.end();) {
    const int bits = std::get<0>(first->first);
    const uintptr_t lowest = use_.address - std::min(use_.address, uintptr_t{1} << bits);
    const auto end = others.lower_bound({bits, use_.address + use_.size});
    for (auto entry = others.lower_bound({bits, lowest}); entry != end; ++entry) {
      const Use& other = *entry->second;
      if (other.node != use_.node || other.address + other.size <= use_.address) continue;
      if (use_.root && use_.root == other.root) continue;
      throw Failure(Cause::kUsage,
                    quoted(use_.name) + " shares memory with " + quoted(other.name) +
                        ", which is already in flight, and one would overwrite the other. Wait "
                        "for that operation first. In a grouped call, pass each tensor once.");
    }
    first = others.lower_bound({bits + 1, 0});
  }
}

}  // namespace bps

// What the tables of one process take, and how much more they may. Any thread may call it.
#pragma once

#include <map>
#include <mutex>

#include "ps_core/telemetry/sample.h"

namespace bps {

class MemoryBudget {
 public:
  explicit MemoryBudget(size_t limit) : limit_(limit) {}

  // Records what one holder has of one table. `owner` is any address that identifies that pair.
  void note(const void* owner, const TableUse& use);
  void forget(const void* owner);
  // The bytes that are left below the limit, and no more than the host can spare.
  size_t room();
  std::vector<TableUse> uses() const;  // One for each table's name.

 private:
  const size_t limit_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::map<const void*, TableUse> uses_;
  size_t used_ = 0;
  size_t most_on_host_ = 0;  // `used_` plus the host's spare memory, when that was last read.
  double next_reading_ = 0;
};

}  // namespace bps

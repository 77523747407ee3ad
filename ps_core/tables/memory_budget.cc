#include "ps_core/tables/memory_budget.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include "ps_core/thread.h"

namespace bps {
namespace {

constexpr double kReadingSeconds = 0.1;

// The host's available memory, less a twentieth of all that it has.
size_t spare_memory() {
  std::ifstream file("/proc/meminfo");
  size_t total = 0;
  std::string name;
  for (size_t kibibytes = 0; file >> name >> kibibytes;) {
    if (name == "MemTotal:") total = kibibytes;
    if (name == "MemAvailable:") return (kibibytes - std::min(kibibytes, total / 20)) << 10;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return SIZE_MAX / 2;
}

}  // namespace

void MemoryBudget::note(const void* owner, const TableUse& use) {
  const std::lock_guard lock(mutex_);
  TableUse& noted = uses_[owner];
  used_ += use.bytes - noted.bytes;
  noted = use;
}

void MemoryBudget::forget(const void* owner) {
  const std::lock_guard lock(mutex_);
  if (const auto entry = uses_.extract(owner)) used_ -= entry.mapped().bytes;
}

size_t MemoryBudget::room() {
  const std::lock_guard lock(mutex_);
  if (const double time = now(); time >= next_reading_) {
    next_reading_ = time + kReadingSeconds;
    most_on_host_ = used_ + spare_memory();
  }
  return std::max(std::min(limit_, most_on_host_), used_) - used_;
}

std::vector<TableUse> MemoryBudget::uses() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, TableUse> by_name;
  for (const auto& [owner, use] : uses_) {
    TableUse& total = by_name[use.name];
    total = {use.name, total.rows + use.rows, total.bytes + use.bytes};
  }
  std::vector<TableUse> totals;
  for (const auto& [name, total] : by_name) {
    if (totals.size() < kMaxTablesShown) totals.push_back(total);
  }
  return totals;
}

}  // namespace bps

// Finding the distinct ids among many, and adding up the rows that have the same id.
#pragma once

#include <vector>

#include "ps_core/tables/spec.h"

namespace bps {

// Numbers ids from 0, in the order in which they first come. One thread owns it.
class IdNumbering {
 public:
  void restart(size_t most_ids);
  uint32_t number_of(int64_t id);
  const std::vector<int64_t>& ids() const { return ids_; }

 private:
  std::vector<uint32_t> places_;  // A hash table of each id's number plus 1.
  std::vector<int64_t> ids_;
};

// The distinct ids of a call, shard by shard. It never changes, so any thread may read it.
struct IdBatch {
  static constexpr size_t kMaxIds = size_t{1} << 31;

  IdBatch(const int64_t* given, size_t count);
  // `rows` has one row for each given id. Writes their sum for each distinct id.
  void merge(const float* rows, size_t width, float* sums) const;

  std::vector<int64_t> ids;
  std::vector<int64_t> positions;              // For each given id, where it is in `ids`.
  std::array<uint32_t, kShards + 1> starts{};  // Where each shard begins in `ids`.
};

}  // namespace bps

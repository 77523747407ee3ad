#include "ps_core/tables/id_batch.h"

#include <numeric>

namespace bps {

void IdNumbering::restart(size_t most_ids) {
  size_t size = 2;
  while (size < 2 * most_ids) size *= 2;
  places_.assign(size, 0);
  ids_.clear();
}

uint32_t IdNumbering::number_of(int64_t id) {
  for (size_t at = id_hash(id);; ++at) {
    uint32_t& place = places_[at & (places_.size() - 1)];
    if (place == 0) {
      ids_.push_back(id);
      place = static_cast<uint32_t>(ids_.size());
    }
    if (ids_[place - 1] == id) return place - 1;
  }
}

IdBatch::IdBatch(const int64_t* given, size_t count) : positions(count) {
  IdNumbering numbering;
  numbering.restart(count);
  for (size_t i = 0; i < count; ++i) positions[i] = numbering.number_of(given[i]);

  for (const int64_t id : numbering.ids()) ++starts[shard_of(id) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  auto ends = starts;
  ids.resize(numbering.ids().size());
  std::vector<uint32_t> moved_to;
  moved_to.reserve(ids.size());
  for (const int64_t id : numbering.ids()) ids[moved_to.emplace_back(ends[shard_of(id)]++)] = id;
  for (int64_t& position : positions) position = moved_to[static_cast<size_t>(position)];
}

void IdBatch::merge(const float* rows, size_t width, float* sums) const {
  std::vector<bool> is_begun(ids.size());
  for (const int64_t position : positions) {
    const auto index = static_cast<size_t>(position);
    float* sum = sums + index * width;
    if (is_begun[index]) {
#pragma omp simd
      for (size_t i = 0; i < width; ++i) sum[i] += rows[i];
    } else {
      std::memcpy(sum, rows, width * sizeof(float));
      is_begun[index] = true;
    }
    rows += width;
  }
}

}  // namespace bps

// Sums of some rows of a table. A parcel holds ids in rising order, and then their rows. A hash of
// the id picks a row's parcel, and so its server, which spreads hot rows over all of them.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ps_core/coding/recipe.h"
#include "transports/pool.h"

namespace bps {

// Adds up the rows that have the same id, in the parcels' order. Throws Garbled.
Buffer merge_rows(const Recipe& recipe, const std::vector<Buffer>& parcels, bool is_last,
                  Pool& pool);

// One rank's rows in one operation, and the merged ones that it gets.
class Rows {
 public:
  Rows(const std::vector<int64_t>& ids, const std::byte* values, size_t row_bytes);

  // Of the rows whose hash, scaled to `whole`, lies in that stretch.
  Buffer parcel(const Recipe& recipe, size_t offset, size_t size, size_t whole, double factor,
                Pool& pool) const;
  void make_room(size_t bytes);  // For all results. Pages that stay unused cost nothing.
  void keep(const Recipe& recipe, const Buffer& result);  // From any lane.

  // These are for after the end.
  size_t count() const { return count_; }
  void write_by_id(int64_t* ids, std::byte* values);

 private:
  struct Own {
    uint64_t hash;
    int64_t id;
    const std::byte* values;
  };

  size_t row_bytes_;
  std::vector<Own> own_;  // By hash.
  std::shared_ptr<std::byte> room_;
  size_t room_bytes_ = 0;
  std::mutex mutex_;
  std::vector<std::pair<const std::byte*, size_t>> results_;
  size_t count_ = 0;
};

}  // namespace bps

// Sums of some rows of a table, such as the gradient of an embedding.
//
// An encoded chunk of n rows holds their n ids as int64, in rising order, and then the n rows. A
// hash of a row's id picks its chunk, and so its server. That spreads the busy rows over all
// servers.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ps_core/coding/chunk_spec.h"
#include "transports/pool.h"

namespace bps {

// Adds up the rows that have the same id, in the order of the chunks. `is_last` is true at the
// server, which divides for an average. Throws Garbled if a chunk is invalid.
Buffer merge_rows(const ChunkSpec& spec, const std::vector<Buffer>& encoded_chunks, bool is_last,
                  Pool& pool);

// One rank's rows in one operation, and the merged rows that it gets back.
//
// The operation owns it. All I/O threads may call encoded() and keep() at once.
class Rows {
 public:
  // `values` has one row for each id, and must stay valid until the operation ends.
  Rows(const std::vector<int64_t>& ids, const std::byte* values, size_t row_bytes);

  // Returns the chunk of the rows with offset <= hash x whole / 2^64 < offset + size. Rows with the
  // same id are added up, and all are multiplied by `factor`.
  Buffer encoded(const ChunkSpec& spec, size_t offset, size_t size, size_t whole, double factor,
                 Pool& pool) const;
  // Allocates for all results, before the first keep(). Pages that stay unused cost nothing.
  void make_room(size_t bytes);
  // Checks and copies one chunk's result. Throws Garbled.
  void keep(const ChunkSpec& spec, const Buffer& result);

  // The caller's thread uses these two after the operation has ended.
  size_t count() const { return count_; }
  // Writes the count() merged rows by rising id, and frees them here.
  void write_by_id(int64_t* ids, std::byte* values);

 private:
  struct Own {
    uint64_t hash;
    int64_t id;
    const std::byte* values;
  };

  size_t row_bytes_;
  std::vector<Own> own_;  // Sorted by hash.
  std::shared_ptr<std::byte> room_;
  size_t room_bytes_ = 0;
  std::mutex mutex_;                                          // Guards the next two.
  std::vector<std::pair<const std::byte*, size_t>> results_;  // Their ranges in `room_`.
  size_t count_ = 0;
};

}  // namespace bps

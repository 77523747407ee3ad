// One copy of one shard: its rows, the *candidates* (ids that await admission), and the undo logs
// of an elastic job. What it does depends only on the order of its calls, so all copies keep the
// same bits.
//
// A holder's thread owns it.
#pragma once

#include <deque>

#include "ps_core/tables/messages.h"
#include "ps_core/tables/row_map.h"
#include "transports/pool.h"

namespace bps {

class Shard {
 public:
  // `spec` must outlive the shard.
  Shard(const TableSpec& spec, uint32_t number, uint32_t steps);

  uint32_t steps() const { return steps_; }
  const RowMap& rows() const { return rows_; }
  size_t bytes() const { return rows_.bytes() + candidates_.bytes() + undo_bytes_; }
  uint32_t count();  // The rows that have not expired.

  // Returns a slot of rows(), or RowMap::kAbsent. A row that has expired is absent.
  uint32_t find(int64_t id) const;
  // Returns the values of a row that the caller is about to change. If the row is new, they are its
  // first value unless `overwrites`.
  std::byte* change(int64_t id, bool overwrites);
  void remove(int64_t id);
  // Takes one step, with one row of `gradients` for each id. Those may be overwritten.
  void step(const Rule& rule, const std::vector<int64_t>& ids, float* gradients);

  Buffer scan(const Scan& scan, Pool& pool) const;
  void load_piece(const Buffer& piece);  // Throws Garbled unless the piece fits this shard.

  void mark(uint32_t number);
  void release_below(uint32_t number);
  void merge(uint32_t number);  // Forgets that mark. The earlier ones can still be reached.
  bool has_mark(uint32_t number) const;
  void rewind(uint32_t number);

 private:
  // What an id was before a change. `bytes` has its values and its state, and is empty if the id
  // was absent.
  struct Before {
    int64_t id;
    uint32_t stamp;
    bool is_candidate;
    std::string bytes;

    size_t size() const { return sizeof(Before) + bytes.size(); }
  };
  // It has at most about 2 x (the shard's ids when it began + its ids now) entries.
  struct UndoLog {
    uint32_t number;
    uint32_t steps;
    Rule::Kind rule;
    size_t ids;  // When it began.
    std::deque<Before> changes = {};
    size_t bytes = 0;
  };

  size_t id_count() const { return size_t{rows_.size()} + candidates_.size(); }
  bool has_expired(const RowMap& map, uint32_t slot) const;
  uint32_t find_to_change(RowMap& map, int64_t id);
  uint32_t insert(RowMap& map, int64_t id);
  void erase(RowMap& map, uint32_t slot);
  bool admits(int64_t id);
  void use_rule(Rule::Kind rule);
  void update(const Rule& rule, int64_t id, float* gradient, std::vector<float>& widened);
  void sweep(RowMap& map, uint32_t& cursor, uint32_t slots);
  bool is_too_long(const UndoLog& undo_log) const;
  void log(const RowMap& map, int64_t id, uint32_t slot);
  void compact(UndoLog& undo_log);
  void undo(const Before& before);

  const TableSpec* spec_;
  uint32_t number_;
  uint32_t steps_;
  Rule::Kind rule_ = Rule::kSgd;
  RowMap rows_;
  RowMap candidates_;  // Their values count the steps in which they have had a gradient.
  uint32_t row_sweep_ = 0;
  uint32_t candidate_sweep_ = 0;
  std::vector<UndoLog> undo_logs_;  // The oldest comes first.
  size_t undo_bytes_ = 0;
};

}  // namespace bps

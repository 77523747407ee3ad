// The messages between a rank and a holder. The rank sends requests, and each gets one reply.
// These are plain values, which belong to no thread.
#pragma once

#include <vector>

#include "ps_core/tables/rules.h"
#include "transports/van.h"

namespace bps {

// Each comment gives the payload, and after the arrow that of the reply. "Ids" are `count` int64,
// and "rows" are one row for each of them. Most requests wait until their shards have applied
// `step` steps. Those that do not are marked with a star.
enum class TableRequest : uint8_t {
  // * `table` is the generation's id, `detail` the rank, and `step` is 1 if the link goes through
  // the network. It has no reply.
  kHello,
  kOpen,  // * A TableSpec. It precedes a link's first request on that table, and has no reply.
  kPing,  // *

  // Ids -> a Found for each id, and then a row for each kFollows. If `detail` is not 0, the rank
  // has the rows as they were after `detail` - 1 steps.
  kPull,
  kOffer,   // * Ids, and their gradients in float32. `detail` numbers the rank's offers.
  kAssign,  // Ids and rows.
  kRemove,  // Ids.
  kAdd,     // Ids and rows -> as for kPull, if `detail` is 1.
  kSeed,    // The same, but it writes only the rows that are absent.

  // The payloads of the rest begin with a ShardSet.
  kVote,     // * A Vote for step number `step`, with the gradients of the offer `detail`.
  kMeasure,  // * A Measure -> a ShardNorm for each shard.
  kCount,    // -> the number of rows in all the shards, as a uint64.
  kScan,     // A Scan of one shard -> a piece.
  kLoad,     // A piece for one shard.
  kReset,    // * Empties the shards, which then count `step` steps.
  kMark,     // Begins the undo log number `detail`.
  kRelease,  // * Drops the undo logs below number `detail`.
  kMerge,    // * Makes the undo log number `detail` a part of the one before it.
  kRewind,   // * Goes back to where the undo log number `detail` began.
  kDrop,     // * Deletes the table.
};

constexpr bool has_ids(TableRequest request) {
  return request >= TableRequest::kPull && request <= TableRequest::kSeed;
}

struct RequestHeader {
  TableRequest request = TableRequest::kPing;
  std::array<uint8_t, 3> unused{};
  uint32_t count = 0;
  uint64_t id = 0;     // The reply repeats it.
  uint64_t table = 0;  // The spec's key.
  uint32_t step = 0;
  uint32_t detail = 0;
};

enum class Refusal : uint64_t {
  kNone,
  kOtherSpec,  // Another rank has opened the table with another spec.
  kNoRoom,
  kNoMark,  // A shard lacks the undo log.
};

struct ReplyHeader {
  uint64_t id = 0;
  Refusal refusal = Refusal::kNone;
  uint64_t room = 0;  // The bytes that the holder's process can still give to tables.
  uint64_t unused = 0;
};

enum class Found : uint8_t { kAbsent, kUnchanged, kFollows };

struct Vote {
  uint32_t voters = 0;  // How many ranks take this step.
  float scale = 1;      // The factor for this rank's gradients.
  Rule rule;
  std::vector<uint32_t> starts;  // Those of the offer's IdBatch. Empty if it has no rows.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.voters, self.scale, self.rule, self.starts);
  }
};

// Asks for the norm of the gradient that a step would apply. Both lists are by rank.
struct Measure {
  double order = 2;  // It may be infinite.
  std::vector<uint32_t> offers;
  std::vector<float> scales;

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.order, self.offers, self.scales);
  }
};

struct ShardNorm {
  double power = 0;      // The sum of |g|^order, or the largest |g|.
  uint64_t offered = 0;  // How many rows of the offers have arrived.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.power, self.offered);
  }
};

// A scan goes through the ids that await admission, and then through the rows. In the other order
// it would miss an id that is admitted between the two halves.
struct Scan {
  static constexpr uint64_t kRows = uint64_t{1} << 32;  // The cursor of the second half.
  static constexpr uint64_t kEnd = 2 * kRows;

  uint64_t cursor = 0;
  uint32_t since = 0;       // Only what has changed after this step.
  bool only_values = true;  // Leaves out the rows' state, and the first half.

  template <typename Self>
  static auto fields(Self& self) {
    return std::tie(self.cursor, self.since, self.only_values);
  }
};

// A piece is a part of a shard. After this header come four arrays with `count` items each: the
// ids, the steps of their last changes as uint32, the values and the states. A candidate's value is
// a uint32 that counts its steps so far. byteps_like/_tables/pieces.py reads this too.
struct PieceHeader {
  uint64_t next = 0;  // The cursor at which the scan goes on.
  uint32_t count = 0;
  Rule::Kind rule = Rule::kSgd;  // Whose state it has.
  uint8_t has_candidates = 0;
  uint16_t unused = 0;
};

}  // namespace bps

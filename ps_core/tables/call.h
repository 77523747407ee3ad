// One call of a rank on a table: the same request to one holder or to several.
//
// The thread that makes a call fills it in, and then leaves it to the client's thread until it is
// done. The caller must keep `input` and `output` alive for that long.
#pragma once

#include <atomic>
#include <memory>

#include "ps_core/tables/id_batch.h"
#include "ps_core/tables/messages.h"
#include "transports/pool.h"

namespace bps {

// The shards that a call is about on one holder.
struct TableRoute {
  uint32_t holder = 0;  // An index among the holders that the client has heard of.
  ShardSet shards;
};

// How far a call's requests to one holder have come.
struct CallCursor {
  size_t route = 0;
  uint32_t shard = 0;
  uint32_t offset = 0;  // Among the batch's ids of that shard.
};

// One request of a call.
struct CallPart {
  RequestHeader header;
  size_t route = 0;
  std::vector<std::pair<uint32_t, uint32_t>> ranges;  // Each is a start in the batch, and a count.
  size_t cost = 0;                                    // Its bytes, or those of its reply.
};

struct TableCall {
  RequestHeader header;
  std::shared_ptr<const TableSpec> spec;
  std::vector<TableRoute> routes;
  bool is_late = false;  // It writes to copies that nobody waits for, and gives way to the others.
  // For a request with ids. The rows follow the batch's order, and those of a table in bfloat16 are
  // float32 here.
  std::shared_ptr<const IdBatch> batch;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::string body;  // For any other request.

  // The results.
  std::atomic<bool> is_done{false};
  bool has_lost_a_holder = false;
  Refusal refusal = Refusal::kNone;
  uint32_t refuser = 0;
  std::vector<std::string> answers;  // By route, for a request without ids.

  size_t unfinished = 0;  // Its cursors in queues, and its requests without a reply.

  bool only_reads() const;
  bool is_refresh() const;           // Whether it asks again for rows that the rank has.
  size_t callers_row_bytes() const;  // In `input` and `output`.
  // Moves the cursor to what is sent next, and returns false if nothing is left.
  bool advance(CallCursor& cursor) const;
  // Makes the next request, and moves the cursor past it.
  CallPart cut(CallCursor& cursor, Pool& pool, Buffer& payload) const;
  void take_reply(const CallPart& part, const Buffer& payload);  // May throw Garbled.

 private:
  size_t sent_row_bytes() const;
  void write_rows(const CallPart& part, std::byte* to) const;
};

}  // namespace bps

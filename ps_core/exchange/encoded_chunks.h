// A rank's two ends of an encoded chunk: the piece that it sends, and what it does with the result.
//
// A chunk is *encoded* if it has a ChunkSpec: it is compressed, holds rows of a table, or accesses
// a slot. These functions keep no state, and run on the thread that owns `pool` or `handlers`.
#pragma once

#include "ps_core/coding/chunk_handlers.h"
#include "ps_core/ops/operation.h"

namespace bps {

// What an encoded chunk covers: a partition of the tensor, or for rows a range of their ids'
// hashes.
struct Span {
  size_t offset;
  size_t size;
};

ChunkSpec spec_for(const Operation& operation, Span span);
// Returns the rank's piece. `input` is the operation's input. The piece may be a slice of it, and
// then holds its lease.
Buffer encode_chunk(const Operation& operation, const ChunkSpec& spec, Span span,
                    const Buffer& input, Pool& pool);
// Writes a chunk's result into the operation's output.
void decode_result(Operation& operation, Span span, const Buffer& result, ChunkHandlers& handlers);

// Runs a whole operation for a group of one rank, which is its own relay and summing site.
void serve_alone(Operation& operation, ChunkHandlers& handlers);

}  // namespace bps

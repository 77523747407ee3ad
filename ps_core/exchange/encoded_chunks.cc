#include "ps_core/exchange/encoded_chunks.h"

#include "ps_core/coding/large_buffer.h"

namespace bps {

ChunkSpec spec_for(const Operation& operation, Span span) {
  ChunkSpec spec = operation.spec;
  if (spec.service != Service::kMergeRows) {
    spec.elements = span.size / size_of(spec.dtype);
    spec.slot.partition = static_cast<uint32_t>(span.offset / operation.partition_bytes);
  }
  return spec;
}

Buffer encode_chunk(const Operation& operation, const ChunkSpec& spec, Span span,
                    const Buffer& input, Pool& pool) {
  if (spec.service == Service::kMergeRows) {
    return operation.table->encoded(spec, span.offset, span.size, operation.extent,
                                    operation.prescale, pool);
  }
  if (spec.service == Service::kRead || spec.service == Service::kDrop) return {};
  if (operation.sends_as_it_is()) return input.slice(span.offset, span.size);
  Buffer copy = take_any_size(pool, span.size);
  operation.read_input(span.offset, span.size, copy.data());
  return copy;
}

void decode_result(Operation& operation, Span span, const Buffer& result, ChunkHandlers& handlers) {
  const ChunkSpec spec = spec_for(operation, span);
  if (spec.service == Service::kWrite || spec.service == Service::kDrop) return;
  if (spec.service == Service::kMergeRows) return operation.table->keep(spec, result);
  Buffer values = result;
  if (spec.service == Service::kCompress) {
    values = operation.receives_as_it_is()
                 ? Buffer(operation.output + span.offset, span.size, nullptr)
                 : take_any_size(handlers.pool(), span.size);
    handlers.compressor().decode(spec, result, 1 / static_cast<float>(spec.divisor), values.data());
  }
  if (values.size() != span.size) throw Garbled();
  operation.write_output(span.offset, span.size, values.data());
}

void serve_alone(Operation& operation, ChunkHandlers& handlers) {
  const Buffer input(operation.input, operation.bytes, nullptr);
  for (size_t offset = 0; offset < operation.extent; offset += operation.partition_bytes) {
    const Span span{offset, std::min(operation.partition_bytes, operation.extent - offset)};
    ChunkSpec spec = spec_for(operation, span);
    spec.occasion = operation.sequence;
    Buffer encoded =
        handlers.on_host(spec, {encode_chunk(operation, spec, span, input, handlers.pool())});
    if (!spec.ends_on_host()) encoded = handlers.across_hosts(spec, {encoded});
    decode_result(operation, span, encoded, handlers);
  }
}

}  // namespace bps

#include "ps_core/data/parcels.h"

#include "ps_core/coding/large_buffer.h"

namespace bps {

Recipe recipe_for(const Operation& operation, Span span) {
  Recipe recipe = operation.recipe;
  if (recipe.service != Service::kMergeRows) {
    recipe.elements = span.size / size_of(recipe.dtype);
    recipe.slot.partition = static_cast<uint32_t>(span.offset / operation.partition_bytes);
  }
  return recipe;
}

Buffer parcel_for(const Operation& operation, const Recipe& recipe, Span span, const Buffer& input,
                  Pool& pool) {
  if (recipe.service == Service::kMergeRows) {
    return operation.table->parcel(recipe, span.offset, span.size, operation.extent,
                                   operation.prescale, pool);
  }
  if (recipe.service == Service::kRead || recipe.service == Service::kDrop) return {};
  if (operation.sends_as_it_is()) return input.slice(span.offset, span.size);
  Buffer copy = take_any(pool, span.size);
  operation.read_input(span.offset, span.size, copy.data());
  return copy;
}

void take_parcel(Operation& operation, Span span, const Buffer& result, Services& services) {
  const Recipe recipe = recipe_for(operation, span);
  if (recipe.service == Service::kWrite || recipe.service == Service::kDrop) return;
  if (recipe.service == Service::kMergeRows) return operation.table->keep(recipe, result);
  Buffer values = result;
  if (recipe.service == Service::kCompress) {
    values = operation.receives_as_it_is()
                 ? Buffer(operation.output + span.offset, span.size, nullptr)
                 : take_any(services.pool(), span.size);
    services.compressor().decode(recipe, result, 1 / static_cast<float>(recipe.divisor),
                                 values.data());
  }
  if (values.size() != span.size) throw Garbled();
  operation.write_output(span.offset, span.size, values.data());
}

void serve_alone(Operation& operation, Services& services) {
  const Buffer input(operation.input, operation.bytes, nullptr);
  for (size_t offset = 0; offset < operation.extent; offset += operation.partition_bytes) {
    const Span span{offset, std::min(operation.partition_bytes, operation.extent - offset)};
    Recipe recipe = recipe_for(operation, span);
    recipe.occasion = operation.sequence;
    Buffer parcel =
        services.on_host(recipe, {parcel_for(operation, recipe, span, input, services.pool())});
    if (!recipe.ends_on_host()) parcel = services.across_hosts(recipe, {parcel});
    take_parcel(operation, span, parcel, services);
  }
}

}  // namespace bps

// A row's first value, which is a pure function of the table's seed, the id and the column.
//
// A checkpoint leaves out the rows that were never stored. So this function is part of its format,
// and must give the same bits on every processor and in every release.
#pragma once

#include "ps_core/tables/spec.h"

namespace bps {

// Writes spec.row_bytes() bytes, of the stored type. `row` must be aligned as a float is.
void write_first_value(const TableSpec& spec, int64_t id, std::byte* row);

}  // namespace bps

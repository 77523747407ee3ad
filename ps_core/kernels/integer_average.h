// Exact integer averages, rounded down. The total is kept in a wider type, so it cannot overflow.
#pragma once

#include "ps_core/kernels/sum.h"

namespace bps {

size_t wide_size_of(DType dtype);

// Adds up inputs of `sum.dtype` into an output of the wide type.
void sum_widening(const Sum& sum);
// Divides the total by `sum.divisor`. The output is of `sum.dtype`.
void average_integers(const Sum& sum, bool wide_inputs);

}  // namespace bps

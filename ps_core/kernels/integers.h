// What the vector kernels leave out for integers: factors, and exact averages, rounded down.
// The total of an average is kept in a wider type, so it cannot overflow.
#pragma once

#include "ps_core/kernels/sum.h"

namespace bps {

size_t wide_size_of(DType dtype);

// Adds up inputs of `sum.dtype` into an output of the wide type.
void sum_widening(const Sum& sum);
// Divides the total by `sum.divisor`. The output is of `sum.dtype`.
void average_integers(const Sum& sum, bool wide_inputs);
// Multiplies the first input by `sum.factor`.
void scale_integers(const Sum& sum);

}  // namespace bps

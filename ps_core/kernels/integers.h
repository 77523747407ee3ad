// The arithmetic on integers that the vector kernels leave out: exact averages, and scaling.
//
// An average is rounded down. Its total is kept in a wider type, so that it cannot overflow.
#pragma once

#include "ps_core/kernels/sum.h"

namespace bps {

// The size of that wider type.
size_t wide_size_of(DType dtype);

// Adds up inputs of `sum.dtype` into an output of the wide type.
void sum_widening(const Sum& sum);
// Adds up inputs of the wide type or of `sum.dtype`, and divides by `sum.divisor`. The output is of
// `sum.dtype`.
void average_integers(const Sum& sum, bool wide_inputs);
// Multiplies the first input by `sum.factor`, as `scale` describes.
void scale_integers(const Sum& sum);

}  // namespace bps

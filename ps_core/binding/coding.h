// The part of byteps_like._core that describes compressors and slots.
#pragma once

#include <pybind11/pybind11.h>

namespace bps {

void bind_coding(pybind11::module_& module);

}  // namespace bps

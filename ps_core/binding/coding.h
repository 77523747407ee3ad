// Binds a compressor's settings, and the enums that describe an access to a slot.
#pragma once

#include <pybind11/pybind11.h>

namespace bps {

void bind_coding(pybind11::module_& module);

}  // namespace bps

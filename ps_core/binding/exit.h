// What a rank needs at the end of its script that Python does not offer: to learn of an uncaught
// exception, and to read or change the exit status.
#pragma once

#include <pybind11/pybind11.h>

namespace bps {

void bind_exit(pybind11::module_& module);

}  // namespace bps

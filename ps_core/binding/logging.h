// Connects the core's log to Python's `logging`. byteps_like/_roles/core_log.py is the other half.
#pragma once

#include <pybind11/pybind11.h>

namespace bps {

void bind_logging(pybind11::module_& module);

}  // namespace bps

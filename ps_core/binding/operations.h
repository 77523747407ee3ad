// Binds the calls that submit operations.
// byteps_like/_core.pyi documents each of them.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/node/node.h"

namespace bps {

void bind_operations(pybind11::module_& module,
                     pybind11::class_<Node, std::shared_ptr<Node>>& node_type);

}  // namespace bps

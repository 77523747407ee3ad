// The part of the Python module through which a rank uses tables.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/node/node.h"

namespace bps {

void bind_tables(pybind11::module_& module,
                 pybind11::class_<Node, std::shared_ptr<Node>>& node_type);

}  // namespace bps

// The part of the module for `bps status` and for timelines.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/node.h"

namespace bps {

void bind_watching(pybind11::module_& module,
                   pybind11::class_<Node, std::shared_ptr<Node>>& node_type);

}  // namespace bps

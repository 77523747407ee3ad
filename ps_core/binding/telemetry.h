// The part of byteps_like._core that asks for a job's status, records timelines and reads them.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/node/node.h"

namespace bps {

void bind_telemetry(pybind11::module_& module,
                    pybind11::class_<Node, std::shared_ptr<Node>>& node_type);

}  // namespace bps

#include "ps_core/binding/watching.h"

#include <pybind11/stl.h>

#include "ps_core/binding/waiting.h"
#include "ps_core/control/status.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;

// Texts from other processes are bytes, since they need not be UTF-8.
py::tuple status_of(const ControlAddress& address, double patience) {
  Status status;
  wait_interruptibly([&](milliseconds /*slice*/) {
    status = ask_status(address, patience);
    return true;
  });
  py::list roles;
  for (const auto& [role, sample] : status.roles) {
    roles.append(py::make_tuple(int{role.state}, role.is_server, role.rank, py::bytes(role.place),
                                role.silent, py::bytes(sample)));
  }
  return py::make_tuple(int{status.overview.stage}, py::bytes(status.overview.detail), roles);
}

py::list interfaces_by_site(const Node& node) {
  py::list names;
  for (const Site& site : node.topology().sites()) {
    names.append(py::bytes(node.topology().member_at(site.first_endpoint).interface));
  }
  return names;
}

}  // namespace

void bind_watching(py::module_& module, py::class_<Node, std::shared_ptr<Node>>& node_type) {
  module.def("ask_status", status_of);
  module.def("status_socket_prefix", status_socket_prefix);
  node_type
      .def("record",
           [](Node& node, const std::string& folder, uint64_t first_step, uint64_t end_step) {
             return py::bytes(node.record(folder, first_step, end_step));
           })
      .def("announce_step", [](Node& node) { node.ledger().announce_step(); })
      .def("stop_recording", &Node::stop_recording, py::call_guard<py::gil_scoped_release>())
      .def("wait_recorded",
           [](Node& node) {
             wait_interruptibly([&](milliseconds slice) { return node.wait_recorded(10 * slice); });
           })
      .def_property_readonly("generation",
                             [](const Node& node) { return node.topology().generation(); })
      .def_property_readonly("interfaces_by_site", interfaces_by_site);
}

}  // namespace bps

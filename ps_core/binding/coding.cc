#include "ps_core/binding/coding.h"

#include "ps_core/coding/chunk_spec.h"

namespace py = pybind11;

namespace bps {

void bind_coding(py::module_& module) {
  py::enum_<Method> methods(module, "Method");
  for (size_t i = 0; i < kMethodNames.size(); ++i) {
    methods.value(kMethodNames[i], static_cast<Method>(i));
  }
  py::enum_<Service>(module, "Access")
      .value("READ", Service::kRead)
      .value("WRITE", Service::kWrite)
      .value("DROP", Service::kDrop);
  py::enum_<Slot::Field>(module, "Field")
      .value("ERROR", Slot::kError)
      .value("MOMENTUM", Slot::kMomentum)
      .value("PROGRESS", Slot::kProgress);
  py::class_<Coding>(module, "Coding")
      .def(py::init<>())
      .def_readwrite("method", &Coding::method)
      .def_readwrite("k", &Coding::k)
      .def_readwrite("scaling", &Coding::scaling)
      .def_readwrite("natural", &Coding::natural)
      .def_readwrite("l2", &Coding::l2)
      .def_readwrite("seed", &Coding::seed)
      .def_readwrite("ef", &Coding::feedback)
      .def_readwrite("momentum", &Coding::momentum)
      .def_readwrite("threshold", &Coding::threshold)
      .def_readwrite("partition_bytes", &Coding::partition_bytes)
      .def_readwrite("least_bytes", &Coding::least_bytes)
      .def_readwrite("serial", &Coding::serial)
      .def_property_readonly("problem", &Coding::problem);
}

}  // namespace bps

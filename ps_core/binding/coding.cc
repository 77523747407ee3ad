#include "ps_core/binding/coding.h"

#include "ps_core/coding/recipe.h"

namespace py = pybind11;

namespace bps {

void bind_coding(py::module_& module) {
  py::enum_<Method>(module, "Method")
      .value("NONE", Method::kNone)
      .value("ONEBIT", Method::kOneBit)
      .value("TOPK", Method::kTopK)
      .value("RANDOMK", Method::kRandomK)
      .value("DITHERING", Method::kDithering);
  py::enum_<Service>(module, "Access")
      .value("READ", Service::kRead)
      .value("WRITE", Service::kWrite)
      .value("SEED", Service::kSeed)
      .value("ADD", Service::kAdd)
      .value("DROP", Service::kDrop);
  py::enum_<Slot::Field>(module, "Field")
      .value("WEIGHTS", Slot::kWeights)
      .value("ERROR", Slot::kError)
      .value("MOMENTUM", Slot::kMomentum)
      .value("PROGRESS", Slot::kProgress);
  py::class_<Coding>(module, "Coding")
      .def(py::init<Method, double, bool, bool, bool, uint64_t, bool, double, double, uint64_t,
                    uint64_t, uint32_t>())
      .def_property_readonly("problem", &Coding::problem);
}

}  // namespace bps

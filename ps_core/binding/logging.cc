#include "ps_core/binding/logging.h"

#include <algorithm>

#include "transports/log.h"

namespace py = pybind11;

namespace bps {
namespace {

PyObject* log_function = nullptr;  // The GIL guards it. It is never released.

// The log's sink. If the interpreter ends during the call, Python ends this thread by unwinding its
// stack. So no object here may have a destructor that calls Python, which rules out pybind11.
bool log_in_python(Level level, const std::string& message) {
  if (Py_IsInitialized() == 0) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* const text =
      PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace");
  PyObject* const result = PyObject_CallFunction(log_function, "iN", static_cast<int>(level), text);
  const bool is_logged = result != nullptr;
  if (!is_logged) PyErr_WriteUnraisable(log_function);
  Py_XDECREF(result);
  PyGILState_Release(gil);
  return is_logged;
}

}  // namespace

void bind_logging(py::module_& module) {
  module.def("set_log_sink", [](py::function function) {
    log_function = function.release().ptr();
    set_log_sink(log_in_python);
  });
  module.def("set_log_level", [](int level) {
    set_log_level(static_cast<Level>(std::clamp(level, 0, static_cast<int>(Level::kSilent))));
  });
  module.attr("WARNING_WITH_STACK") = static_cast<int>(Level::kWarningWithStack);
  module.def("close_log_sink", close_log_sink, py::call_guard<py::gil_scoped_release>());
}

}  // namespace bps

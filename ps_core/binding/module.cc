// byteps_like._core. Its interface is described in byteps_like/_core.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <system_error>

#include "ps_core/binding/operations.h"
#include "ps_core/binding/waiting.h"
#include "ps_core/binding/watching.h"
#include "ps_core/control/scheduler.h"
#include "ps_core/node.h"
#include "transports/log.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;

// A forked child has none of its parent's threads, so it must not try to stop them.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_fork_safe(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [creator = getpid()](T* object) {
            if (getpid() == creator) delete object;
          }};
}

using Stage = Outcome::Stage;

template <Stage stage, typename Role>
void wait_for(Role& role) {
  wait_interruptibly([&](milliseconds slice) { return role.outcome().wait(stage, slice); });
}

void raise(const Failure& failure) {
  constexpr std::array kClasses{"ConfigError", "PeerLostError", "MismatchError",
                                "StallError",  "UsageError",    "Error"};
  const auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(
      failure.what(), static_cast<Py_ssize_t>(std::strlen(failure.what())), "replace"));
  const char* name = kClasses.at(static_cast<size_t>(failure.cause()));
  PyErr_SetObject(py::module_::import("byteps_like._errors").attr(name).ptr(), text.ptr());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Failure& failure) {
    raise(failure);
  } catch (const std::bad_alloc& error) {
    raise(system_failure("This process", error));
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code != EADDRINUSE && code != EADDRNOTAVAIL && code != EACCES) {
      return raise(system_failure("This process", error));
    }
    // The caller knows which variable gave the address.
    PyErr_SetObject(PyExc_OSError, py::make_tuple(code, error.what()).ptr());
  }
}

// Python's exit handlers cannot change the status, short of skipping the rest of the clean-up.
void turn_success_into_failure() {
#ifdef __GLIBC__
  on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0) _exit(1);
      },
      nullptr);
#endif
}

// Python's exit handlers do not learn the status either. False where C's do not.
bool leave_as_the_status_says([[maybe_unused]] const std::shared_ptr<Node>& node) {
#ifdef __GLIBC__
  const auto leave = [](int status, void* held) {
    const std::unique_ptr<std::shared_ptr<Node>> owner(static_cast<std::shared_ptr<Node>*>(held));
    Node& leaving = **owner;
    if (status == 0) {
      leaving.finish();
    } else {
      leaving.abandon("exited with status " + std::to_string(status) + ".");
    }
    try {
      while (!leaving.outcome().wait(Stage::kEnded, milliseconds(1000))) {
      }
    } catch (const Failure&) {
      if (status == 0) _exit(1);  // The launcher has been told why.
    }
  };
  return on_exit(leave, new std::shared_ptr<Node>(node)) == 0;
#else
  return false;
#endif
}

void bind_settings(py::module_& module) {
  py::enum_<Level>(module, "Level")
      .value("INFO", Level::kInfo)
      .value("WARNING", Level::kWarning)
      .value("SILENT", Level::kSilent);
  py::class_<Terms>(module, "Terms")
      .def(py::init<uint32_t, uint32_t, std::string, bool, uint32_t>());
  py::class_<Timeouts>(module, "Timeouts").def(py::init<double, double, double, double, bool>());
  py::class_<DeviceOptions>(module, "DeviceOptions")
      .def(py::init<std::string, int, uint8_t, size_t>());
  py::class_<ControlAddress>(module, "ControlAddress")
      .def(py::init<std::string, std::string, std::string>());
  py::class_<Member>(module, "Member")
      .def(py::init([](bool is_server, int32_t worker_id, int32_t rank, uint32_t local_rank,
                       uint32_t local_size, const std::string& launch, const std::string& machine,
                       const std::string& place, const std::string& process,
                       const std::string& interface) {
             Member member{is_server, worker_id, rank,  local_rank, local_size,
                           launch,    machine,   place, process};
             member.interface = interface;
             return member;
           }),
           py::arg("is_server"), py::arg("worker_id"), py::arg("rank"), py::arg("local_rank"),
           py::arg("local_size"), py::arg("launch"), py::arg("machine"), py::arg("place"),
           py::arg("process"), py::arg("interface"))
      .def_readonly("rank", &Member::rank)
      .def_readonly("local_rank", &Member::local_rank)
      .def_readonly("local_size", &Member::local_size)
      .def_readonly("is_latecomer", &Member::is_latecomer);
  py::class_<Application>(module, "Application")
      .def(py::init<Terms, Member, double, std::string, bool>());
}

std::vector<std::vector<uint32_t>> ranks_by_host(const Node& node) {
  std::vector<std::vector<uint32_t>> hosts(node.topology().hosts());
  for (size_t host = 0; host < hosts.size(); ++host) {
    hosts[host] = node.topology().sites()[host].members;
  }
  return hosts;
}

void bind_node(py::module_& module) {
  using NodePointer = std::shared_ptr<Node>;
  py::class_<Node, NodePointer> type(module, "Node");
  bind_operations(module, type);
  bind_watching(module, type);
  type.def(py::init([](const Application& application, const Timeouts& timeouts,
                       const ControlAddress& scheduler, const std::string& scheduler_name,
                       const std::vector<std::string>& lanes, const std::string& launcher_pipe,
                       const DeviceOptions& devices, const std::string& facts,
                       const std::vector<std::string>& counter_files) {
        return make_fork_safe<Node>(NodeConfig{application, timeouts, scheduler, scheduler_name,
                                               lanes, launcher_pipe, devices, facts,
                                               counter_files});
      }))
      .def("wait_started", &wait_for<Stage::kRunning, Node>)
      .def("wait_for_recess", &wait_for<Stage::kRecess, Node>)
      .def("wait_ended", &wait_for<Stage::kEnded, Node>)
      .def("suspend", &Node::suspend)
      .def_property_readonly("in_recess",
                             [](Node& node) { return node.outcome().stage() == Stage::kRecess; })
      .def_property_readonly("cause_of_recess",
                             [](Node& node) { return py::bytes(node.cause_of_recess()); })
      .def_property_readonly("has_newcomers", &Node::has_newcomers)
      .def("finish", &Node::finish)
      .def("abandon", &Node::abandon)
      .def_property_readonly("member", &Node::self)
      .def_property_readonly("ranks", [](const Node& node) { return node.topology().ranks(); })
      .def_property_readonly("hosts", [](const Node& node) { return node.topology().hosts(); })
      .def_property_readonly("ranks_by_host", &ranks_by_host)
      .def_property_readonly("shares", [](const Node& node) {
        return shares_of_sum(node.topology(), node.whole_job()->hosts(), {});
      });
}

}  // namespace
}  // namespace bps

PYBIND11_MODULE(_core, module) {
  using namespace bps;
  py::register_local_exception_translator(translate);
  bind_settings(module);
  bind_node(module);
  py::class_<Scheduler, std::shared_ptr<Scheduler>>(module, "Scheduler")
      .def(py::init([](const Terms& terms, const ControlAddress& address, const Timeouts& timeouts,
                       const std::string& problem) {
        return make_fork_safe<Scheduler>(terms, address, timeouts, problem);
      }))
      .def_property_readonly("address", &Scheduler::address)
      .def("wait_ended", &wait_for<Stage::kEnded, Scheduler>);
  module.def("report_early_failure", report_early_failure,
             py::call_guard<py::gil_scoped_release>());
  module.def("leave_as_the_status_says", leave_as_the_status_says);
  module.def("set_log_level", set_log_level);
  module.def("turn_success_into_failure", turn_success_into_failure);
}

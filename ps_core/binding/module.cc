// byteps_like._core. Its interface is described in byteps_like/_core.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <system_error>

#include "ps_core/binding/tensor_view.h"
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

// Sleeps without the GIL, in slices, so that Ctrl-C and other signal handlers get their turn.
template <typename Wait>
void wait_interruptibly(Wait wait) {
  for (;;) {
    // Not in a destructor: taking the GIL back ends a daemon thread when Python is exiting.
    PyThreadState* state = PyEval_SaveThread();
    bool done = false;
    std::exception_ptr error;
    try {
      done = wait(milliseconds(100));
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (error) std::rethrow_exception(error);
    if (done) return;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

template <typename Role>
void wait_ended(Role& role) {
  wait_interruptibly([&](milliseconds slice) { return role.outcome().wait_ended(slice); });
}

// An operation, and the Python objects whose memory it uses.
class Pending {
 public:
  Pending(std::shared_ptr<Node> node, Request request, const py::object& input,
          const py::object& output, uint8_t type_code)
      : node_(std::move(node)) {
    TensorView source(input, type_code, output.is_none() && request.signature.kind != Kind::kPut);
    request.input = request.output = source.data;
    owners_[0] = source.owner;
    if (!output.is_none()) {
      const TensorView target(output, type_code, true);
      if (target.shape != source.shape || target.type.bits != source.type.bits) {
        throw Failure(Cause::kUsage, "The output must have the input's shape and type.");
      }
      request.output = target.data;
      owners_[1] = target.owner;
    }
    request.signature.type = source.type;
    request.signature.shape = std::move(source.shape);
    operation_ = node_->submit(std::move(request));
  }
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() {
    if (operation_->done) return;
    for (py::object& owner : owners_) owner.release();  // A lane may still write there.
  }

  bool poll() { return node_->wait_done(*operation_, milliseconds(0)); }
  void wait() {
    if (!operation_->done) {
      wait_interruptibly(
          [this](milliseconds slice) { return node_->wait_done(*operation_, slice); });
    }
    if (operation_->failure) throw Failure(*operation_->failure);
  }

 private:
  std::shared_ptr<Node> node_;
  std::shared_ptr<Operation> operation_;
  std::array<py::object, 2> owners_;
};

void translate(std::exception_ptr thrown) {
  constexpr std::array kClasses{"ConfigError", "PeerLostError", "MismatchError",
                                "StallError",  "UsageError",    "Error"};
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Failure& failure) {
    const auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(
        failure.what(), static_cast<Py_ssize_t>(std::strlen(failure.what())), "replace"));
    const char* name = kClasses.at(static_cast<size_t>(failure.cause()));
    PyErr_SetObject(py::module_::import("byteps_like._errors").attr(name).ptr(), text.ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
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

void bind_settings(py::module_& module) {
  py::enum_<Kind>(module, "Kind")
      .value("SUM", Kind::kSum)
      .value("AVERAGE", Kind::kAverage)
      .value("BROADCAST", Kind::kBroadcast)
      .value("PUT", Kind::kPut)
      .value("GET", Kind::kGet);
  py::enum_<Level>(module, "Level")
      .value("INFO", Level::kInfo)
      .value("WARNING", Level::kWarning)
      .value("SILENT", Level::kSilent);
  py::class_<Terms>(module, "Terms").def(py::init<uint32_t, uint32_t, std::string, bool>());
  py::class_<Timeouts>(module, "Timeouts").def(py::init<double, double, double, double>());
  py::class_<DeviceOptions>(module, "DeviceOptions")
      .def(py::init<std::string, int, uint8_t, size_t>());
  py::class_<ControlAddress>(module, "ControlAddress").def(py::init<std::string, std::string>());
  py::class_<Member>(module, "Member")
      .def(py::init([](bool is_server, int32_t worker_id, int32_t rank, uint32_t local_rank,
                       uint32_t local_size, const std::string& launch, const std::string& machine,
                       const std::string& place) {
             return Member{is_server, worker_id, rank,  local_rank, local_size,
                           launch,    machine,   place, {}};
           }),
           py::arg("is_server"), py::arg("worker_id"), py::arg("rank"), py::arg("local_rank"),
           py::arg("local_size"), py::arg("launch"), py::arg("machine"), py::arg("place"))
      .def_readonly("rank", &Member::rank)
      .def_readonly("local_rank", &Member::local_rank)
      .def_readonly("local_size", &Member::local_size);
}

void bind_node(py::module_& module) {
  using NodePointer = std::shared_ptr<Node>;
  py::class_<Pending>(module, "Pending").def("poll", &Pending::poll).def("wait", &Pending::wait);
  py::class_<Node, NodePointer>(module, "Node")
      .def(py::init([](const Terms& terms, const Member& member, const Timeouts& timeouts,
                       const ControlAddress& scheduler, const std::string& scheduler_name,
                       const std::vector<std::string>& lanes, const std::string& launcher_pipe,
                       const DeviceOptions& devices, const std::string& problem) {
        return make_fork_safe<Node>(NodeConfig{terms, member, timeouts, scheduler, scheduler_name,
                                               lanes, launcher_pipe, devices, problem});
      }))
      .def("wait_started",
           [](Node& node) {
             wait_interruptibly(
                 [&](milliseconds slice) { return node.outcome().wait_started(slice); });
           })
      .def("wait_ended", &wait_ended<Node>)
      .def("finish", &Node::finish)
      .def("abandon", &Node::abandon)
      .def_property_readonly("member", &Node::self)
      .def_property_readonly("ranks", [](const Node& node) { return node.topology().ranks(); })
      .def_property_readonly("hosts", [](const Node& node) { return node.topology().hosts(); })
      .def_property_readonly("shares",
                             [](const Node& node) { return shares_of_sum(node.topology(), {}); })
      .def("submit",
           [](const NodePointer& node, Kind kind, std::string name, const py::object& input,
              const py::object& output, uint8_t type_code, int64_t priority, int32_t root) {
             Request request{std::move(name), {kind, {}, root, {}}};
             request.priority = priority;
             return std::make_unique<Pending>(node, std::move(request), input, output, type_code);
           })
      .def("request", [](const NodePointer& node, Kind kind, uint32_t server, uint64_t key,
                         const py::object& value) {
        Request request{"key " + std::to_string(key), {kind, {}, 0, {}}};
        request.server = server;
        request.key = key;
        return std::make_unique<Pending>(node, std::move(request), value, py::none(),
                                         ElementType::kUInt);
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
        return make_fork_safe<Scheduler>(terms, address, timeouts.peer, timeouts.start, problem);
      }))
      .def("wait_ended", &wait_ended<Scheduler>);
  module.def("report_early_failure", report_early_failure,
             py::call_guard<py::gil_scoped_release>());
  module.def("set_log_level", set_log_level);
  module.def("turn_success_into_failure", turn_success_into_failure);
}

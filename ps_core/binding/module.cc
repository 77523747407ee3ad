// The Python module byteps_like._core, with its errors, settings, Node and Scheduler.
// byteps_like/_core.pyi describes the interface.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <set>
#include <system_error>

#include "ps_core/binding/exit.h"
#include "ps_core/binding/fork_safe.h"
#include "ps_core/binding/logging.h"
#include "ps_core/binding/messenger.h"
#include "ps_core/binding/operations.h"
#include "ps_core/binding/tables.h"
#include "ps_core/binding/telemetry.h"
#include "ps_core/binding/waiting.h"
#include "ps_core/control/scheduler/scheduler.h"
#include "ps_core/node/node.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;

using Stage = Outcome::Stage;

template <Stage stage, typename NodeOrScheduler>
void wait_for(NodeOrScheduler& owner) {
  wait_interruptibly([&](milliseconds slice) { return owner.outcome().wait(stage, slice); });
}

void raise_if_failed(Scheduler& scheduler) {
  scheduler.outcome().wait(Stage::kEnded, milliseconds(0));
}

// `own` is the scheduler in this process, if there is one. If that scheduler runs out of
// descriptors, it cannot send its failure even to this rank, so the rank checks it directly.
void wait_started(Node& node, Scheduler* own) {
  wait_interruptibly([&](milliseconds slice) {
    if (node.outcome().wait(Stage::kRunning, slice)) return true;
    if (own != nullptr) raise_if_failed(*own);
    return false;
  });
}

void set_python_error(const Failure& failure) {
  // In the order of Cause.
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
    set_python_error(failure);
  } catch (const VanError& error) {
    set_python_error({Cause::kConfig, error.what()});
  } catch (const std::bad_alloc& error) {
    set_python_error(system_failure("This process", error));
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code != EADDRINUSE && code != EADDRNOTAVAIL && code != EACCES) {
      return set_python_error(system_failure("This process", error));
    }
    // An address cannot be used. The caller knows which variable gave it, and words the error.
    PyErr_SetObject(PyExc_OSError, py::make_tuple(code, error.what()).ptr());
  }
}

void bind_settings(py::module_& module) {
  py::class_<JobConfig>(module, "JobConfig")
      .def(py::init<uint32_t, uint32_t, std::string, bool, uint32_t>(), py::kw_only(),
           py::arg("workers"), py::arg("servers"), py::arg("van"), py::arg("shared_memory"),
           py::arg("min_ranks"));
  py::class_<Timeouts>(module, "Timeouts")
      .def(py::init<double, double, double, double, bool>(), py::kw_only(), py::arg("peer"),
           py::arg("start"), py::arg("stall_warning"), py::arg("stall"),
           py::arg("starts_with_a_rank"));
  py::class_<DeviceOptions>(module, "DeviceOptions")
      .def(py::init<std::string, int, uint8_t, uint8_t, uint16_t, bool, size_t, uint32_t,
                    uint32_t>(),
           py::kw_only(), py::arg("devices"), py::arg("gid_index"), py::arg("traffic_class"),
           py::arg("service_level"), py::arg("partition_index"), py::arg("separate_rails"),
           py::arg("memory_bytes"), py::arg("process"), py::arg("processes"));
  py::enum_<Lossless>(module, "Lossless")
      .value("auto", Lossless::kAuto)
      .value("on", Lossless::kOn)
      .value("off", Lossless::kOff);
  py::class_<Security>(module, "Security")
      .def(py::init<std::string, bool, uint64_t>(), py::kw_only(), py::arg("key") = py::bytes(),
           py::arg("encrypts") = true, py::arg("job_tag") = 0);
  py::class_<ControlAddress>(module, "ControlAddress")
      .def(py::init<std::string, std::string, Security>(), py::arg("van"), py::arg("address"),
           py::arg("security"));
  py::class_<Member>(module, "Member")
      .def(py::init([](bool is_server, int32_t worker_id, int32_t rank, uint32_t local_rank,
                       uint32_t local_size, const std::string& launch, const std::string& machine,
                       const std::string& location, const std::string& process,
                       const std::string& interface, uint32_t first_cpu, uint32_t cpus,
                       const std::string& local_stage) {
             Member member{is_server, worker_id, rank,     local_rank, local_size,
                           launch,    machine,   location, process};
             member.interface = interface;
             member.first_cpu = first_cpu;
             member.cpus = cpus;
             member.local_stage = local_stage;
             return member;
           }),
           py::kw_only(), py::arg("is_server"), py::arg("worker_id"), py::arg("rank"),
           py::arg("local_rank"), py::arg("local_size"), py::arg("launch"), py::arg("machine"),
           py::arg("location"), py::arg("process"), py::arg("interface"), py::arg("first_cpu") = 0,
           py::arg("cpus") = 0, py::arg("local_stage") = "")
      .def_readonly("rank", &Member::rank)
      .def_readonly("local_rank", &Member::local_rank)
      .def_readonly("local_size", &Member::local_size)
      .def_readonly("is_latecomer", &Member::is_latecomer);
  py::class_<Registration>(module, "Registration")
      .def(py::init<JobConfig, Member, double, std::string, bool>(), py::kw_only(), py::arg("job"),
           py::arg("member"), py::arg("timeout"), py::arg("problem"), py::arg("resumes"));
}

void keep_tensors_in(Node& node, const py::buffer& memory) {
  const py::buffer_info bytes = memory.request(/*writable=*/true);
  node.keep_tensors_in(static_cast<std::byte*>(bytes.ptr),
                       static_cast<size_t>(bytes.size * bytes.itemsize));
}

std::vector<std::vector<uint32_t>> ranks_by_host(const Node& node) {
  std::vector<std::vector<uint32_t>> hosts(node.topology().hosts());
  for (size_t host = 0; host < hosts.size(); ++host) {
    hosts[host] = node.topology().sites()[host].members;
  }
  return hosts;
}

std::set<std::string> local_stages(const Node& node) {
  const Topology& topology = node.topology();
  std::set<std::string> offered;
  for (uint32_t rank = 0; rank < topology.ranks(); ++rank) {
    offered.insert(topology.member_at(topology.endpoint_of(rank, 0)).local_stage);
  }
  return offered;
}

void bind_holders(py::module_& module) {
  py::class_<HolderThreads, std::shared_ptr<HolderThreads>>(module, "Holders")
      .def(py::init([](const std::string& van, double timeout, const DeviceOptions& devices,
                       const ControlAddress& scheduler,
                       const std::vector<std::string>& listen_addresses, size_t memory_limit) {
             return make_fork_safe<HolderThreads>(
                 VanOptions{van, timeout, devices, scheduler.security}, listen_addresses,
                 memory_limit);
           }),
           py::kw_only(), py::arg("van"), py::arg("timeout"), py::arg("devices"),
           py::arg("scheduler"), py::arg("listen_addresses"), py::arg("memory_limit"))
      .def("stop", &HolderThreads::stop, py::call_guard<py::gil_scoped_release>());
}

void bind_deputy(py::module_& module) {
  py::class_<DeputyThread, std::shared_ptr<DeputyThread>>(module, "Deputy")
      .def(py::init([](const ControlAddress& scheduler, const std::string& listen_address,
                       const std::string& signpost_address, const std::string& process,
                       const Timeouts& timeouts) {
             return make_fork_safe<DeputyThread>(
                 Deputy::Options{scheduler, listen_address, signpost_address, process, timeouts});
           }),
           py::kw_only(), py::arg("scheduler"), py::arg("listen_address"),
           py::arg("signpost_address"), py::arg("process"), py::arg("timeouts"));
}

void bind_node(py::module_& module) {
  using NodePointer = std::shared_ptr<Node>;
  py::class_<Node, NodePointer> type(module, "Node");
  bind_operations(module, type);
  bind_telemetry(module, type);
  bind_tables(module, type);
  type.def(py::init([](const Registration& registration, const Timeouts& timeouts,
                       const ControlAddress& scheduler, const std::string& scheduler_name,
                       const std::vector<std::string>& listen_addresses,
                       const std::string& launcher_pipe, const DeviceOptions& devices,
                       const std::string& facts, const std::vector<std::string>& counter_files,
                       Lossless lossless, const std::shared_ptr<HolderThreads>& holders,
                       const std::shared_ptr<DeputyThread>& deputy) {
             return make_fork_safe<Node>(NodeConfig{
                 registration, timeouts, scheduler, scheduler_name, listen_addresses, launcher_pipe,
                 devices, facts, counter_files, lossless, holders, deputy});
           }),
           py::kw_only(), py::arg("registration"), py::arg("timeouts"), py::arg("scheduler"),
           py::arg("scheduler_name"), py::arg("listen_addresses"), py::arg("launcher_pipe"),
           py::arg("devices"), py::arg("facts"), py::arg("counter_files"), py::arg("lossless"),
           py::arg("holders").none(false), py::arg("deputy"))
      .def_property_readonly("deputy", &Node::deputy)
      .def("wait_started", wait_started, py::arg("own") = py::none())
      .def("wait_for_regrouping", &wait_for<Stage::kRegrouping, Node>)
      .def("wait_ended", &wait_for<Stage::kEnded, Node>)
      .def("suspend", &Node::suspend)
      .def_property_readonly(
          "is_regrouping", [](Node& node) { return node.outcome().stage() == Stage::kRegrouping; })
      .def_property_readonly("regrouping_cause",
                             [](Node& node) { return py::bytes(node.regrouping_cause()); })
      .def_property_readonly("has_newcomers", &Node::has_newcomers)
      .def_property_readonly("has_finished_peer", &Node::has_finished_peer)
      .def("announce_next_exchange", &Node::announce_next_exchange)
      .def("keep_tensors_in", keep_tensors_in, py::keep_alive<1, 2>())
      .def("finish", &Node::finish)
      .def("abandon", &Node::abandon)
      .def_property_readonly("member", &Node::self)
      .def_property_readonly("ranks", [](const Node& node) { return node.topology().ranks(); })
      .def_property_readonly("hosts", [](const Node& node) { return node.topology().hosts(); })
      .def_property_readonly("ranks_by_host", &ranks_by_host)
      .def_property_readonly("local_stages", &local_stages)
      .def_property_readonly("shares", [](const Node& node) {
        return shares_of_sum(node.topology(), node.whole_job()->hosts(), {});
      });
}

void bind_scheduler(py::module_& module) {
  py::class_<Scheduler, std::shared_ptr<Scheduler>>(module, "Scheduler")
      .def(py::init([](const JobConfig& job, const ControlAddress& address,
                       const Timeouts& timeouts, const std::string& problem) {
             return make_fork_safe<Scheduler>(job, address, timeouts, problem);
           }),
           py::kw_only(), py::arg("job"), py::arg("address"), py::arg("timeouts"),
           py::arg("problem"))
      .def("check", raise_if_failed)
      .def_property_readonly("address", &Scheduler::address)
      .def("stop", &Scheduler::stop)
      .def("end_job", &Scheduler::end_job)
      .def("resign", &Scheduler::resign)
      .def("wait_ended", &wait_for<Stage::kEnded, Scheduler>);
  module.def("report_early_failure", report_early_failure,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace
}  // namespace bps

PYBIND11_MODULE(_core, module) {
  using namespace bps;
  py::register_local_exception_translator(translate);
  bind_settings(module);
  bind_holders(module);
  bind_deputy(module);
  bind_messenger(module);
  bind_node(module);
  bind_scheduler(module);
  bind_exit(module);
  bind_logging(module);
}

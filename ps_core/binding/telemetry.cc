#include "ps_core/binding/telemetry.h"

#include <pybind11/stl.h>

#include "ps_core/binding/waiting.h"
#include "ps_core/control/status.h"
#include "ps_core/telemetry/reader.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;

// A text from another process or from a file need not be UTF-8. Bad bytes become escapes.
py::str to_text(const std::string& bytes) {
  PyObject* text =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace");
  if (text == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(text);
}

// The getter of a text field.
template <typename T>
auto text_of(std::string T::* field) {
  return [field](const T& owner) { return to_text(owner.*field); };
}

// The getter of a field that Python receives as a copy. A reference would tie each item of a list
// to its owner, which is slow for the millions of records in a long recording.
template <typename T, typename Field>
auto copy_of(Field T::* field) {
  return [field](const T& owner) { return owner.*field; };
}

// The getter of one traffic counter's sum over all sites.
auto total_of(uint64_t SiteTraffic::* counter) {
  return [counter](const Sample& sample) {
    uint64_t total = 0;
    for (const SiteTraffic& site : sample.traffic) total += site.*counter;
    return total;
  };
}

// The name that traces show. Null, which becomes None, for a value that is no Kind.
const char* kind_name(const OperationRecord& operation) {
  switch (static_cast<Kind>(operation.kind)) {
    case Kind::kAllReduce:
      return "allreduce";
    case Kind::kReduceScatter:
      return "reducescatter";
    case Kind::kRows:
      return "rows";
    case Kind::kBroadcast:
      return "broadcast";
    case Kind::kAllGather:
      return "allgather";
    case Kind::kAllToAll:
      return "alltoall";
    case Kind::kJoin:
      return "join";
    case Kind::kPut:
      return "put";
    case Kind::kGet:
      return "get";
    case Kind::kAccess:
      return "access";
  }
  return nullptr;
}

void bind_samples(py::module_& module) {
  py::class_<Identity>(module, "Identity")
      .def_readonly("job", &Identity::job)
      .def_readonly("generation", &Identity::generation)
      .def_readonly("is_server", &Identity::is_server)
      .def_readonly("rank", &Identity::rank)
      .def_readonly("site", &Identity::site)
      .def_readonly("ranks", &Identity::ranks)
      .def_readonly("hosts", &Identity::hosts)
      .def_property_readonly("facts", text_of(&Identity::facts));
  py::class_<Totals>(module, "Totals")
      .def_readonly("step", &Totals::step)
      .def_readonly("operations", &Totals::operations)
      .def_readonly("bytes", &Totals::bytes)
      .def_readonly("summed_bytes", &Totals::summed_bytes)
      .def_readonly("waiting", &Totals::waiting)
      .def_readonly("for_others", &Totals::for_others)
      .def_readonly("transferring", &Totals::transferring);
  py::class_<PendingOperation>(module, "PendingOperation")
      .def_readonly("submitted_at", &PendingOperation::submitted_at)
      .def_readonly("bytes", &PendingOperation::bytes)
      .def_readonly("matched", &PendingOperation::matched)
      .def_property_readonly("name", text_of(&PendingOperation::name))
      .def_property_readonly(
          "ranks", [](const PendingOperation& self) { return py::tuple(py::cast(self.ranks)); });
  py::class_<SiteTraffic>(module, "SiteTraffic")
      .def_readonly("site", &SiteTraffic::site)
      .def_readonly("sent", &SiteTraffic::sent)
      .def_readonly("received", &SiteTraffic::received)
      .def_readonly("chunks", &SiteTraffic::chunks)
      .def_readonly("queued_ns", &SiteTraffic::queued_ns);
  py::class_<ThreadUse>(module, "ThreadUse")
      .def_readonly("id", &ThreadUse::id)
      .def_readonly("is_ours", &ThreadUse::is_ours)
      .def_readonly("running_ns", &ThreadUse::running_ns)
      .def_readonly("queued_ns", &ThreadUse::queued_ns);
  py::class_<TableUse>(module, "TableUse")
      .def_property_readonly("name", text_of(&TableUse::name))
      .def_readonly("rows", &TableUse::rows)
      .def_readonly("bytes", &TableUse::bytes);
  py::class_<Sample>(module, "Sample")
      .def_readonly("time", &Sample::time)
      .def_property_readonly("totals", copy_of(&Sample::totals))
      .def_readonly("last_submission", &Sample::last_submission)
      .def_readonly("pending_count", &Sample::pending_count)
      .def_property_readonly("pending", copy_of(&Sample::pending))
      .def_property_readonly("traffic", copy_of(&Sample::traffic))
      .def_property_readonly("sent", total_of(&SiteTraffic::sent))
      .def_property_readonly("received", total_of(&SiteTraffic::received))
      .def_readonly("saved", &Sample::saved)
      .def_readonly("sent_for_tables", &Sample::sent_for_tables)
      .def_readonly("received_for_tables", &Sample::received_for_tables)
      .def_property_readonly("threads", copy_of(&Sample::threads))
      .def_property_readonly("has_kernel_figures",
                             [](const Sample& self) { return !self.threads.empty(); })
      .def_property_readonly("tables", copy_of(&Sample::tables))
      .def_readonly("cpus", &Sample::cpus)
      .def_readonly("counters", &Sample::counters);
}

void bind_recordings(py::module_& module) {
  py::class_<IdentityRecord>(module, "IdentityRecord")
      .def_readonly("began", &IdentityRecord::began)
      .def_readonly("calendar", &IdentityRecord::calendar)
      .def_property_readonly("identity", copy_of(&IdentityRecord::identity));
  py::class_<ClockRecord>(module, "ClockRecord")
      .def_readonly("asked_at", &ClockRecord::asked_at)
      .def_readonly("scheduler_time", &ClockRecord::scheduler_time)
      .def_readonly("answered_at", &ClockRecord::answered_at);
  py::class_<StepRecord>(module, "StepRecord")
      .def_readonly("began", &StepRecord::began)
      .def_property_readonly("totals", copy_of(&StepRecord::totals));
  py::class_<WaitRecord>(module, "WaitRecord")
      .def_readonly("began", &WaitRecord::began)
      .def_readonly("ended", &WaitRecord::ended);
  py::class_<OperationRecord>(module, "OperationRecord")
      .def_readonly("began", &OperationRecord::began)
      .def_readonly("matched", &OperationRecord::matched)
      .def_readonly("ended", &OperationRecord::ended)
      .def_readonly("step", &OperationRecord::step)
      .def_readonly("bytes", &OperationRecord::bytes)
      .def_readonly("plan", &OperationRecord::plan)
      .def_property_readonly("kind", kind_name)
      .def_readonly("failed", &OperationRecord::failed)
      .def_property_readonly("name", text_of(&OperationRecord::name));
  py::class_<ServiceRecord>(module, "ServiceRecord")
      .def_readonly("began", &ServiceRecord::began)
      .def_readonly("ended", &ServiceRecord::ended)
      .def_readonly("work", &ServiceRecord::work)
      .def_readonly("bytes", &ServiceRecord::bytes)
      .def_readonly("plan", &ServiceRecord::plan);
  py::class_<LostServerRecord>(module, "LostServerRecord")
      .def_readonly("time", &LostServerRecord::time)
      .def_property_readonly("name", text_of(&LostServerRecord::name));
  py::class_<Recording>(module, "Recording")
      .def_property_readonly("opening", copy_of(&Recording::opening))
      .def_property_readonly("clocks", copy_of(&Recording::clocks))
      .def_property_readonly("samples", copy_of(&Recording::samples))
      .def_property_readonly("steps", copy_of(&Recording::steps))
      .def_property_readonly("waits", copy_of(&Recording::waits))
      .def_property_readonly("operations", copy_of(&Recording::operations))
      .def_property_readonly("services", copy_of(&Recording::services))
      .def_property_readonly("lost_servers", copy_of(&Recording::lost_servers))
      .def_property_readonly("failure", text_of(&Recording::failure));
  module.def("read_recording", read_recording, py::arg("data"), py::arg("only_identity"));
}

Status status_of(const ControlAddress& address, double timeout) {
  Status status;
  without_gil([&] { status = ask_status(address, timeout); });
  return status;
}

// One rank or server: what the scheduler knows of it, and its own answer if it gave one.
struct MemberReport {
  MemberStatus status;
  std::optional<StatusAnswer> answer;
};

std::vector<MemberReport> member_reports(const Status& status) {
  std::vector<MemberReport> reports;
  reports.reserve(status.roles.size());
  for (const auto& [role, answer] : status.roles) {
    reports.push_back({role, read_status_answer(answer)});
  }
  return reports;
}

void bind_status(py::module_& module) {
  py::enum_<Overview::Stage>(module, "JobStage")
      .value("GATHERING", Overview::kGathering)
      .value("RUNNING", Overview::kRunning)
      .value("REGROUPING", Overview::kRegrouping)
      .value("ENDED", Overview::kEnded);
  py::enum_<MemberStatus::State>(module, "MemberState")
      .value("WAITING", MemberStatus::kWaiting)
      .value("RUNNING", MemberStatus::kRunning)
      .value("FINISHED", MemberStatus::kFinished)
      .value("AWAY", MemberStatus::kAway)
      .value("LOST", MemberStatus::kLost);
  py::class_<StatusAnswer>(module, "StatusAnswer")
      .def_property_readonly("identity", copy_of(&StatusAnswer::identity))
      .def_property_readonly("sample", copy_of(&StatusAnswer::sample));
  py::class_<MemberReport>(module, "MemberReport")
      .def_property_readonly("state", [](const MemberReport& self) { return self.status.state; })
      .def_property_readonly("is_server",
                             [](const MemberReport& self) { return self.status.is_server; })
      .def_property_readonly("rank", [](const MemberReport& self) { return self.status.rank; })
      .def_property_readonly("location",
                             [](const MemberReport& self) { return to_text(self.status.location); })
      .def_property_readonly("silent_seconds",
                             [](const MemberReport& self) { return self.status.silent; })
      .def_property_readonly("answer", copy_of(&MemberReport::answer));
  py::class_<Status>(module, "JobStatus")
      .def_property_readonly("stage", [](const Status& self) { return self.overview.stage; })
      .def_property_readonly("detail",
                             [](const Status& self) { return to_text(self.overview.detail); })
      .def_property_readonly("roles", member_reports);
  module.def("ask_status", status_of);
  module.def("status_socket_prefix", status_socket_prefix);
}

py::list interfaces_by_site(const Node& node) {
  py::list names;
  for (const Site& site : node.topology().sites()) {
    names.append(py::bytes(node.topology().member_at(site.first_endpoint).interface));
  }
  return names;
}

}  // namespace

void bind_telemetry(py::module_& module, py::class_<Node, std::shared_ptr<Node>>& node_type) {
  bind_samples(module);
  bind_recordings(module);
  bind_status(module);
  node_type
      .def("record",
           [](Node& node, const std::string& folder, uint64_t first_step, uint64_t end_step) {
             return py::bytes(node.record(folder, first_step, end_step));
           })
      .def("announce_step", [](Node& node) { node.operation_table().announce_step(); })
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

#include "ps_core/binding/tables.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "ps_core/binding/waiting.h"
#include "ps_core/text.h"
#include "ps_core/thread.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;
using FloatArray = py::array_t<float, py::array::c_style>;

struct Routes {
  std::vector<TableRoute> routes;
};

// While it lives, timelines and `bps status` show that the rank waits for the rows of a call.
class ShownWait {
 public:
  ShownWait(Node& node, const TableCall& call) : table_(node.operation_table()) {
    if (call.output == nullptr) return;
    Request request;
    request.name = call.spec->name;
    request.group = node.whole_job();
    request.signature.kind = call.input != nullptr ? Kind::kPut : Kind::kGet;
    request.signature.type = {ElementType::kUInt, 8};
    request.signature.shape = {static_cast<int64_t>(call.batch->ids.size()),
                               static_cast<int64_t>(call.spec->row_bytes())};
    operation_ = std::make_shared<Operation>(std::move(request), node.topology(), node.self().rank);
    table_.open({operation_});
    table_.begin_wait(*operation_);
  }
  ShownWait(const ShownWait&) = delete;
  ShownWait& operator=(const ShownWait&) = delete;
  ~ShownWait() {
    if (operation_ != nullptr && !operation_->done) table_.complete(*operation_);
  }

 private:
  OperationTable& table_;
  std::shared_ptr<Operation> operation_;
};

// Python's handle on a Node's TableClient. It keeps alive the arrays of the calls in flight. Any
// Python thread may call it, with the GIL.
class ClientHandle {
 public:
  ClientHandle(std::shared_ptr<Node> node, double stall_timeout)
      : node_(std::move(node)), stall_timeout_(stall_timeout) {
    node_->want_holders();
    wait([this](milliseconds slice) { return client().wait_open(slice); });
  }
  ClientHandle(const ClientHandle&) = delete;
  ClientHandle& operator=(const ClientHandle&) = delete;
  // The client's thread must stop before the arrays in flight are freed. A forked child lacks that
  // thread.
  ~ClientHandle() {
    if (getpid() == creator_) client().close(job_has_shut_down());
  }

  TableClient& client() const { return node_->tables(); }

  std::shared_ptr<TableCall> start(const std::shared_ptr<TableSpec>& spec, TableRequest request,
                                   const Routes& routes, uint32_t step, uint32_t detail,
                                   const std::shared_ptr<IdBatch>& batch,
                                   const std::optional<py::array>& input,
                                   std::optional<py::array> output, std::string body,
                                   bool is_late) {
    if (has_ids(request) != (batch != nullptr) || body.size() > kMaxPayload - sizeof(ShardSet)) {
      throw py::value_error("The request does not fit its arguments.");
    }
    auto call = std::make_shared<TableCall>();
    call->header = {request, {}, 0, 0, spec->key, step, detail};
    call->spec = spec;
    call->routes = routes.routes;
    call->is_late = is_late;
    call->batch = batch;
    call->body = std::move(body);
    if (input) call->input = static_cast<const std::byte*>(checked(*input, *call).data());
    if (output) call->output = static_cast<std::byte*>(checked(*output, *call).mutable_data());
    in_flight_.remove_if([](const InFlight& one) { return one.call->is_done.load(); });
    if (input || output) in_flight_.push_back({call, input, std::move(output)});
    client().start(call);
    return call;
  }

  void wait_done(const TableCall& call) const {
    const ShownWait shown(*node_, call);
    if (!call.is_done) wait([&](milliseconds slice) { return client().wait_done(call, slice); });
  }

  template <typename Wait>
  void wait(Wait is_over) const {
    const double began = now();
    wait_interruptibly([&](milliseconds slice) {
      if (is_over(slice)) return true;
      if (stall_timeout_ == 0 || awake_since(began) < stall_timeout_) return false;
      const std::string what = "has waited for a table's rows for " + seconds_text(stall_timeout_) +
                               " (BYTEPS_STALL_TIMEOUT). Some rank has not finished its step.";
      node_->abandon(what);
      throw Failure(Cause::kStall, node_->self().name() + " " + what);
    });
  }

 private:
  struct InFlight {
    std::shared_ptr<TableCall> call;
    std::optional<py::array> input;
    std::optional<py::array> output;
  };

  static py::array checked(const py::array& rows, const TableCall& call) {
    if (call.batch == nullptr || (rows.flags() & py::array::c_style) == 0 ||
        static_cast<size_t>(rows.nbytes()) != call.batch->ids.size() * call.callers_row_bytes()) {
      throw py::value_error("The rows do not fit their ids.");
    }
    return rows;
  }

  std::shared_ptr<Node> node_;
  double stall_timeout_;
  pid_t creator_ = getpid();
  std::list<InFlight> in_flight_;
};

// The getter of a batch's field, as an array that views it.
template <typename Field>
auto view_of(Field IdBatch::* field) {
  return [field](const py::object& batch) {
    const Field& items = batch.cast<const IdBatch&>().*field;
    return py::array(static_cast<py::ssize_t>(items.size()), items.data(), batch);
  };
}

std::shared_ptr<IdBatch> make_batch(const py::array_t<int64_t, py::array::c_style>& ids) {
  const auto count = static_cast<size_t>(ids.size());
  if (count >= IdBatch::kMaxIds) throw Failure(Cause::kUsage, "One call takes under 2^31 ids.");
  std::shared_ptr<IdBatch> batch;
  without_gil([&, data = ids.data()] { batch = std::make_shared<IdBatch>(data, count); });
  return batch;
}

FloatArray merged(const IdBatch& batch, const FloatArray& rows) {
  if (rows.ndim() != 2 || static_cast<size_t>(rows.shape(0)) != batch.positions.size()) {
    throw py::value_error("The rows do not fit their ids.");
  }
  FloatArray sums({static_cast<py::ssize_t>(batch.ids.size()), rows.shape(1)});
  const auto width = static_cast<size_t>(rows.shape(1));
  without_gil([&, from = rows.data(), to = sums.mutable_data()] {
    const DefaultFloatingPoint for_the_sums;
    batch.merge(from, width, to);
  });
  return sums;
}

Routes make_routes(const std::map<uint32_t, std::vector<uint32_t>>& shards_by_holder) {
  Routes made;
  for (const auto& [holder, shards] : shards_by_holder) {
    TableRoute& route = made.routes.emplace_back(TableRoute{holder, {}});
    for (const uint32_t shard : shards) route.shards.add(shard);
  }
  return made;
}

void bind_table_values(py::module_& module) {
  module.attr("SHARDS") = kShards;
  module.attr("MAX_ROW_BYTES") = kMaxRowBytes;
  module.attr("ROW_OVERHEAD") = RowMap::kMostOverhead;
  py::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64)
      .value("int8", DType::kInt8)
      .value("uint8", DType::kUInt8)
      .value("int16", DType::kInt16)
      .value("int32", DType::kInt32)
      .value("int64", DType::kInt64);
  py::class_<TableSpec, std::shared_ptr<TableSpec>>(module, "TableSpec")
      .def(py::init<uint64_t, std::string, uint32_t, DType, bool, float, float, uint64_t, uint32_t,
                    uint32_t, std::optional<int64_t>, bool>(),
           py::kw_only(), py::arg("key"), py::arg("name"), py::arg("width"), py::arg("dtype"),
           py::arg("is_normal"), py::arg("center"), py::arg("spread"), py::arg("seed"),
           py::arg("admit_after"), py::arg("expire_after"), py::arg("zero_id"),
           py::arg("ends_with_generation"));
  py::class_<IdBatch, std::shared_ptr<IdBatch>>(module, "IdBatch")
      .def(py::init(&make_batch))
      .def("__len__", [](const IdBatch& batch) { return batch.ids.size(); })
      .def("merge", merged)
      .def_property_readonly("ids", view_of(&IdBatch::ids))
      .def_property_readonly("positions", view_of(&IdBatch::positions))
      .def_property_readonly("starts", view_of(&IdBatch::starts));
  py::class_<Routes>(module, "Routes").def(py::init(&make_routes));
  py::class_<HolderNews>(module, "HolderNews")
      .def_readonly("is_server", &HolderNews::is_server)
      .def_readonly("process", &HolderNews::process)
      .def_readonly("host", &HolderNews::host)
      .def_property_readonly("name", [](const HolderNews& self) { return py::bytes(self.name); })
      .def_property_readonly("threads",
                             [](const HolderNews& self) { return self.addresses.size(); })
      .def_property_readonly(
          "is_leaving", [](const HolderNews& self) { return self.state == HolderNews::kLeaving; })
      .def_property_readonly(
          "is_lost", [](const HolderNews& self) { return self.state == HolderNews::kLost; });
}

void bind_table_messages(py::module_& module) {
  py::enum_<TableRequest>(module, "TableRequest")
      .value("PULL", TableRequest::kPull)
      .value("OFFER", TableRequest::kOffer)
      .value("ASSIGN", TableRequest::kAssign)
      .value("REMOVE", TableRequest::kRemove)
      .value("ADD", TableRequest::kAdd)
      .value("SEED", TableRequest::kSeed)
      .value("VOTE", TableRequest::kVote)
      .value("MEASURE", TableRequest::kMeasure)
      .value("COUNT", TableRequest::kCount)
      .value("SCAN", TableRequest::kScan)
      .value("LOAD", TableRequest::kLoad)
      .value("RESET", TableRequest::kReset)
      .value("MARK", TableRequest::kMark)
      .value("RELEASE", TableRequest::kRelease)
      .value("MERGE", TableRequest::kMerge)
      .value("REWIND", TableRequest::kRewind)
      .value("DROP", TableRequest::kDrop);
  py::enum_<Refusal>(module, "Refusal")
      .value("NONE", Refusal::kNone)
      .value("OTHER_SPEC", Refusal::kOtherSpec)
      .value("NO_ROOM", Refusal::kNoRoom)
      .value("NO_MARK", Refusal::kNoMark);
  module.def("vote_body", [](uint32_t voters, float scale, const std::shared_ptr<IdBatch>& batch,
                             uint8_t kind, float lr, float weight_decay, float shrink,
                             float momentum, float gain, bool nesterov, float offset, float eps,
                             float rate1, float rate2, float l1, float l2, float l2_shrinkage) {
    const Rule rule{static_cast<Rule::Kind>(kind),
                    lr,
                    weight_decay,
                    shrink,
                    momentum,
                    gain,
                    nesterov,
                    offset,
                    eps,
                    rate1,
                    rate2,
                    l1,
                    l2,
                    l2_shrinkage};
    Vote vote{voters, scale, rule, {}};
    if (batch != nullptr) vote.starts.assign(batch->starts.begin(), batch->starts.end());
    return py::bytes(Writer(vote).bytes());
  });
  module.def(
      "measure_body", [](double order, std::vector<uint32_t> offers, std::vector<float> scales) {
        return py::bytes(Writer(Measure{order, std::move(offers), std::move(scales)}).bytes());
      });
  module.def("scan_body", [](uint64_t cursor, uint32_t since, bool only_values) {
    return py::bytes(Writer(Scan{cursor, since, only_values}).bytes());
  });
  py::class_<TableCall, std::shared_ptr<TableCall>>(module, "TableCall")
      .def_readonly("has_lost_a_holder", &TableCall::has_lost_a_holder)
      .def_readonly("refusal", &TableCall::refusal)
      .def_readonly("refuser", &TableCall::refuser)
      .def_property_readonly("answers", [](const TableCall& call) {
        py::list answers;
        for (const std::string& answer : call.answers) answers.append(py::bytes(answer));
        return answers;
      });
}

}  // namespace

void bind_tables(py::module_& module, py::class_<Node, std::shared_ptr<Node>>& node_type) {
  bind_table_values(module);
  bind_table_messages(module);
  py::class_<ClientHandle>(module, "TableClient")
      .def(py::init<std::shared_ptr<Node>, double>())
      .def("start", &ClientHandle::start)
      .def("hurry", [](const ClientHandle& self) { self.client().hurry(); })
      .def("wait", &ClientHandle::wait_done)
      .def("wait_idle",
           [](const ClientHandle& self) {
             self.wait([&](milliseconds slice) { return self.client().wait_idle(slice); });
           })
      .def("news", [](const ClientHandle& self) { return self.client().news(); })
      .def("rooms", [](const ClientHandle& self) { return self.client().rooms(); })
      .def_property_readonly("news_count",
                             [](const ClientHandle& self) { return self.client().news_count(); })
      .def_property_readonly("first_news_count", [](const ClientHandle& self) {
        return self.client().first_news_count();
      });
  node_type.def("leave_tables", &Node::leave_tables)
      .def_property_readonly("holders", &Node::holders);
}

}  // namespace bps

#include "ps_core/binding/operations.h"

#include <pybind11/stl.h>

#include <array>

#include "ps_core/binding/coding.h"
#include "ps_core/binding/tensor_view.h"
#include "ps_core/binding/waiting.h"
#include "ps_core/coding/result_memory.h"
#include "ps_core/kernels/sum.h"
#include "ps_core/thread.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;
using NodePointer = std::shared_ptr<Node>;
using Owners = std::array<py::object, 2>;
// A name, the input, the output, the type's code and the size of a piece. With rows, the output's
// place holds their ids.
using Operand = std::tuple<std::string, py::object, py::object, uint8_t, size_t>;
// The settings, the code of the 16-bit type on the wire or 0, the learning rate and the loss scale.
using Losses = std::tuple<std::optional<Coding>, uint8_t, double, double>;

struct GroupHandle {
  std::shared_ptr<const Group> group;
};

struct ResultMemory {
  std::shared_ptr<std::byte> data;
  size_t size;
};

// An operation, and the Python objects whose memory it uses.
class Pending {
 public:
  Pending(NodePointer node, std::shared_ptr<Operation> operation, Owners owners)
      : node_(std::move(node)), operation_(std::move(operation)), owners_(std::move(owners)) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() {
    if (operation_->done) return;
    for (py::object& owner : owners_) owner.release();  // A lane may still write there.
  }

  bool poll() { return node_->wait_done(*operation_, milliseconds(0)); }
  void supply(size_t bytes) { node_->supply(operation_, bytes); }
  void be_patient() { operation_->patient = true; }
  void await_elsewhere() { node_->ledger().await_elsewhere(*operation_); }
  void follow(uint64_t ticket) { node_->ledger().follow(*operation_, ticket); }

  void wait() {
    wait_for(std::nullopt);
    if (operation_->failure) throw Failure(*operation_->failure);
  }
  bool wait_for(std::optional<double> seconds) {
    const double began = now();
    return wait_unless([&] { return seconds && now() - began >= *seconds; }, false);
  }
  bool wait_unless_crossed() {
    return wait_unless([this] { return operation_->crossed.exchange(false); }, true);
  }

  bool withdraw() {
    node_->withdraw(operation_);
    wait_unless([] { return false; }, true);
    return operation_->withdrawn;
  }

  size_t result_bytes() const { return operation_->done ? operation_->output_bytes : 0; }
  std::vector<int64_t> received() const {
    return operation_->done ? operation_->received : std::vector<int64_t>();
  }
  std::optional<ResultMemory> take_memory() {
    if (!operation_->done || operation_->own_output == nullptr) return std::nullopt;
    return ResultMemory{std::move(operation_->own_output), operation_->output_bytes};
  }
  std::pair<ResultMemory, ResultMemory> take_rows() {
    const Operation& operation = *operation_;
    if (!operation.done || operation.table == nullptr)
      throw Failure(Cause::kUsage, "It has no rows.");
    const auto room = [count = operation.table->count()](size_t each) {
      return ResultMemory{take_result_memory(count * each), count * each};
    };
    const ResultMemory ids = room(sizeof(int64_t));
    const ResultMemory values = room(operation.signature.row_bytes());
    operation.table->write_by_id(reinterpret_cast<int64_t*>(ids.data.get()), values.data.get());
    if (operation.postscale != 1) {
      scale(operation.stored, values.data.get(), values.data.get(), values.size,
            operation.postscale);
    }
    return {ids, values};
  }
  // Of the tensor and of each partition, if it is compressed.
  std::optional<std::pair<size_t, size_t>> elements() const {
    if (operation_->recipe.service != Service::kCompress) return std::nullopt;
    const size_t width = size_of(operation_->recipe.dtype);
    return std::pair(operation_->bytes / width, operation_->partition_bytes / width);
  }

 private:
  template <typename GiveUp>
  bool wait_unless(GiveUp give_up, bool would_yield) {
    if (operation_->done) return true;
    wait_interruptibly([&](milliseconds slice) {
      return node_->wait_done(*operation_, slice, would_yield) || give_up();
    });
    return operation_->done;
  }

  NodePointer node_;
  std::shared_ptr<Operation> operation_;
  Owners owners_;
};

// With no output, a result of the input's shape lands in the input.
Owners attach(Request& request, const py::object& input, const py::object& output,
              uint8_t type_code) {
  const Kind kind = request.signature.kind;
  const bool reshapes = is_ragged(kind) || kind == Kind::kReduceScatter || kind == Kind::kRows;
  const bool in_place = output.is_none() && !reshapes;
  TensorView source(input, type_code, in_place && kind != Kind::kPut);
  request.signature.type = source.type;
  request.signature.shape = std::move(source.shape);
  request.input = source.data;
  if (in_place) {
    request.output = source.data;
    request.output_bytes = request.signature.bytes();
  }
  if (output.is_none()) return {source.owner};
  if (kind == Kind::kRows) {
    const TensorView ids(output, ElementType::kInt, false);
    if (ids.type.dtype() != DType::kInt64 || ids.shape.size() != 1) {
      throw Failure(Cause::kUsage, "Row ids must be a vector of int64.");
    }
    request.ids.resize(static_cast<size_t>(ids.shape[0]));
    std::copy_n(ids.data, request.ids.size() * sizeof(int64_t),
                reinterpret_cast<std::byte*>(request.ids.data()));
    return {source.owner};
  }
  const TensorView target(output, type_code, true);
  if (target.type.bits != source.type.bits ||
      (!reshapes && target.shape != request.signature.shape)) {
    throw Failure(Cause::kUsage, "The output must have the input's shape and type.");
  }
  request.output = target.data;
  request.output_bytes = target.type.bits / 8U;
  for (const int64_t length : target.shape) request.output_bytes *= static_cast<size_t>(length);
  return {source.owner, target.owner};
}

std::vector<std::unique_ptr<Pending>> submit(const NodePointer& node, const Request& common,
                                             const std::vector<Operand>& operands) {
  std::vector<Request> requests(operands.size(), common);
  std::vector<Owners> owners;
  owners.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& [name, input, output, type_code, piece_bytes] = operands[i];
    requests[i].name = name;
    requests[i].piece_bytes = piece_bytes;
    owners.push_back(attach(requests[i], input, output, type_code));
  }
  std::vector<std::unique_ptr<Pending>> pending;
  pending.reserve(operands.size());
  for (auto& operation : node->submit(std::move(requests))) {
    pending.push_back(
        std::make_unique<Pending>(node, std::move(operation), std::move(owners[pending.size()])));
  }
  return pending;
}

std::optional<std::vector<Ledger::Notice>> next_notices(Node& node) {
  std::vector<Ledger::Notice> notices;
  bool open = true;
  wait_interruptibly([&](milliseconds slice) {
    open = node.ledger().wait_for_notices(notices, 100 * slice);
    return !open || !notices.empty();
  });
  return open ? std::optional(notices) : std::nullopt;
}

void bind_types(py::module_& module) {
  py::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::kAllReduce)
      .value("REDUCESCATTER", Kind::kReduceScatter)
      .value("ROWS", Kind::kRows)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLGATHER", Kind::kAllGather)
      .value("ALLTOALL", Kind::kAllToAll)
      .value("JOIN", Kind::kJoin)
      .value("PUT", Kind::kPut)
      .value("GET", Kind::kGet);
  py::enum_<Op>(module, "Op")
      .value("SUM", Op::kSum)
      .value("AVERAGE", Op::kAverage)
      .value("MIN", Op::kMin)
      .value("MAX", Op::kMax)
      .value("PRODUCT", Op::kProduct);
  const py::class_<GroupHandle> group(module, "Group");
  py::class_<ResultMemory>(module, "ResultMemory", py::buffer_protocol())
      .def_buffer([](const ResultMemory& memory) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(memory.data.get()),
                               static_cast<py::ssize_t>(memory.size));
      });
  py::class_<Pending>(module, "Pending")
      .def("poll", &Pending::poll)
      .def("wait", &Pending::wait)
      .def("wait_for", &Pending::wait_for)
      .def("wait_unless_crossed", &Pending::wait_unless_crossed)
      .def("withdraw", &Pending::withdraw)
      .def("supply", &Pending::supply)
      .def("be_patient", &Pending::be_patient)
      .def("await_elsewhere", &Pending::await_elsewhere)
      .def("follow", &Pending::follow)
      .def("take_memory", &Pending::take_memory)
      .def("take_rows", &Pending::take_rows)
      .def_property_readonly("elements", &Pending::elements)
      .def_property_readonly("result_bytes", &Pending::result_bytes)
      .def_property_readonly("received", &Pending::received);
}

}  // namespace

void bind_operations(py::module_& module, py::class_<Node, NodePointer>& node_type) {
  bind_types(module);
  bind_coding(module);
  node_type.def("next_notices", next_notices)
      .def("group",
           [](const Node& node, std::vector<int32_t> ranks) {
             return GroupHandle{std::make_shared<Group>(node.topology(), std::move(ranks))};
           })
      .def("submit",
           [](const NodePointer& node, const GroupHandle& group, Kind kind, Op op, int32_t root,
              int64_t priority, double prescale, double postscale, std::vector<int64_t> splits,
              int64_t table_rows, const std::optional<Losses>& losses,
              const std::vector<Operand>& operands) {
             Request common;
             common.table_rows = table_rows;
             if (losses) {
               const auto& [coding, wire_code, learning_rate, loss_scale] = *losses;
               common.signature.coding = coding;
               if (wire_code != 0) common.wire = ElementType{wire_code, 16};
               common.recipe.learning_rate = learning_rate;
               common.recipe.loss_scale = loss_scale;
             }
             common.signature.kind = kind;
             common.signature.op = op;
             common.signature.root = root;
             common.group = group.group;
             common.splits = std::move(splits);
             common.priority = priority;
             common.prescale = prescale;
             common.postscale = postscale;
             return submit(node, common, operands);
           })
      .def("access",
           [](const NodePointer& node, const GroupHandle& group, Service service, Slot::Field field,
              bool on_host, uint32_t serial, size_t partition_bytes,
              const std::vector<Operand>& operands) {
             Request common;
             common.signature.kind = Kind::kAccess;
             common.group = group.group;
             common.recipe.service = service;
             common.recipe.slot.field = field;
             common.recipe.slot.on_host = on_host;
             common.recipe.coding.serial = serial;
             common.partition_bytes = partition_bytes;
             return submit(node, common, operands);
           })
      .def("request", [](const NodePointer& node, Kind kind, uint32_t server, uint64_t key,
                         const py::object& value) {
        Request request;
        request.signature.kind = kind;
        request.group = node->whole_job();
        request.server = server;
        request.key = key;
        const Operand operand{"key " + std::to_string(key), value, py::none(), ElementType::kUInt,
                              0};
        return std::move(submit(node, request, {operand})[0]);
      });
}

}  // namespace bps

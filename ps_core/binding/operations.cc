#include "ps_core/binding/operations.h"

#include <pybind11/stl.h>

#include "ps_core/binding/attribute.h"
#include "ps_core/binding/coding.h"
#include "ps_core/binding/memory_claim.h"
#include "ps_core/binding/pending.h"
#include "ps_core/binding/tensor_view.h"
#include "ps_core/binding/waiting.h"

namespace py = pybind11;

namespace bps {
namespace {

using std::chrono::milliseconds;
using NodePointer = std::shared_ptr<Node>;
using AddressRange = std::pair<uintptr_t, uintptr_t>;  // Its begin and its end.

// pybind11 would copy a list, so this wraps one.
class HeldClaims {
 public:
  explicit HeldClaims(Claims claims) : claims_(std::move(claims)) {}
  HeldClaims(const HeldClaims&) = delete;
  HeldClaims& operator=(const HeldClaims&) = delete;

 private:
  Claims claims_;
};

// Where a tensor lies on a device, from which Python copies it to the host in pieces.
struct DeviceLayout {
  size_t piece_bytes;
  uintptr_t input_address;
  uintptr_t output_address;
};

// One tensor of a call: its name, and the fields of its `Exchange` in Python.
struct Operand {
  std::string name;
  py::object input;
  py::object output = py::none();
  py::object row_ids = py::none();
  uint8_t type_code = ElementType::kUInt;
  std::optional<DeviceLayout> device;
};

// pybind11 cannot hold a shared pointer to a const object, so this wraps one.
struct GroupHandle {
  std::shared_ptr<const Group> group;
};

// Reads a `Call`. Its tensors and its compression come apart from it.
Request read_call(py::handle call) {
  static const Attribute<Kind> kind("kind");
  static const Attribute<Op> op("op");
  static const Attribute<int32_t> root_rank("root_rank");
  static const Attribute<int64_t> priority("priority");
  static const Attribute<double> prescale("prescale");
  static const Attribute<double> postscale("postscale");
  static const Attribute<std::vector<int64_t>> splits("splits");
  static const Attribute<int64_t> table_rows("table_rows");
  static const Attribute<bool> has_numbered_name("has_numbered_name");
  static const Attribute<std::string> label("label");
  static const Attribute<Part> part("part");
  Request request;
  request.signature.kind = kind.of(call);
  request.signature.op = op.of(call);
  request.signature.root = root_rank.of(call);
  request.priority = priority.of(call);
  request.prescale = prescale.of(call);
  request.postscale = postscale.of(call);
  request.splits = splits.of(call);
  request.table_rows = table_rows.of(call);
  request.part = part.of(call);
  request.has_numbered_name = has_numbered_name.of(call);
  if (request.has_numbered_name) request.label = label.of(call);
  return request;
}

// Reads a `CodecArguments` into the request.
void read_compression(py::handle compression, Request& request) {
  static const Attribute<std::optional<Coding>> coding("coding");
  static const Attribute<uint8_t> wire_type_code("wire_type_code");
  static const Attribute<double> learning_rate("learning_rate");
  static const Attribute<double> loss_scale("loss_scale");
  request.signature.coding = coding.of(compression);
  if (const uint8_t code = wire_type_code.of(compression); code != 0) {
    request.wire = ElementType{code, 16};
  }
  request.spec.learning_rate = learning_rate.of(compression);
  request.spec.loss_scale = loss_scale.of(compression);
}

// Reads a `SlotAddress`, as the request for an access to those slots.
Request read_slot_address(py::handle address) {
  static const Attribute<Slot::Field> field("field");
  static const Attribute<bool> on_host("on_host");
  static const Attribute<uint32_t> serial("serial");
  static const Attribute<size_t> partition_bytes("partition_bytes");
  Request request;
  request.signature.kind = Kind::kAccess;
  request.spec.slot.field = field.of(address);
  request.spec.slot.on_host = on_host.of(address);
  request.spec.coding.serial = serial.of(address);
  request.partition_bytes = partition_bytes.of(address);
  return request;
}

// Reads the layout of a `Staging`, or of None.
std::optional<DeviceLayout> read_device_layout(py::handle staging) {
  if (staging.is_none()) return std::nullopt;
  static const Attribute<py::object> layout("layout");
  static const Attribute<size_t> piece_bytes("piece_bytes");
  static const Attribute<uintptr_t> input_address("input_address");
  static const Attribute<uintptr_t> output_address("output_address");
  const py::object device = layout.of(staging);
  return DeviceLayout{piece_bytes.of(device), input_address.of(device), output_address.of(device)};
}

std::string read_name(py::handle name) {
  try {
    return name.cast<std::string>();
  } catch (const py::cast_error&) {
    throw py::type_error("A tensor's name must be a string of valid Unicode.");
  }
}

// Reads a dict from each tensor's name to its `Exchange`.
std::vector<Operand> read_operands(const py::dict& exchanges) {
  static const Attribute<py::object> input("input");
  static const Attribute<py::object> output("output");
  static const Attribute<py::object> row_ids("row_ids");
  static const Attribute<uint8_t> type_code("type_code");
  static const Attribute<py::object> staging("staging");
  std::vector<Operand> operands;
  operands.reserve(exchanges.size());
  for (const auto& [name, exchange] : exchanges) {
    operands.push_back({read_name(name), input.of(exchange), output.of(exchange),
                        row_ids.of(exchange), type_code.of(exchange),
                        read_device_layout(staging.of(exchange))});
  }
  return operands;
}

std::vector<int64_t> read_row_ids(const py::object& tensor) {
  const TensorView view(tensor, ElementType::kInt, false);
  if (view.type.dtype() != DType::kInt64 || view.shape.size() != 1) {
    throw Failure(Cause::kUsage, "Row ids must be a vector of int64.");
  }
  std::vector<int64_t> ids(static_cast<size_t>(view.shape[0]));
  std::copy_n(view.data, ids.size() * sizeof(int64_t), reinterpret_cast<std::byte*>(ids.data()));
  return ids;
}

// Points the request at the operand's memory. If there is no output, a result that has the input's
// shape overwrites the input, and any other result gets memory from the core.
Owners attach(Request& request, const Operand& operand) {
  const Kind kind = request.signature.kind;
  const bool reshapes = is_ragged(kind) || kind == Kind::kReduceScatter || kind == Kind::kRows;
  const bool in_place = operand.output.is_none() && !reshapes;
  TensorView source(operand.input, operand.type_code, in_place);
  request.signature.type = source.type;
  request.signature.shape = std::move(source.shape);
  request.input = source.data;
  if (in_place) {
    request.output = source.data;
    request.output_bytes = request.signature.bytes();
  }
  if (kind == Kind::kRows && !operand.row_ids.is_none())
    request.ids = read_row_ids(operand.row_ids);
  if (operand.output.is_none() || kind == Kind::kRows) return {source.owner};
  const TensorView target(operand.output, operand.type_code, true);
  if (target.type.bits != source.type.bits ||
      (!reshapes && target.shape != request.signature.shape)) {
    throw Failure(Cause::kUsage, "The output must have the input's shape and type.");
  }
  request.output = target.data;
  request.output_bytes = target.type.bits / 8U;
  for (const int64_t length : target.shape) request.output_bytes *= static_cast<size_t>(length);
  return {source.owner, target.owner};
}

Claims claim_memory(const Node& node, const std::string& name, AddressRange input,
                    AddressRange output, std::optional<int32_t> root) {
  // The input may be a part of the output, or the other way round.
  const bool overlaps = input.first < output.second && output.first < input.second;
  Claims claims;
  const auto claim = [&](AddressRange range, bool writes) {
    const auto [begin, end] = range;
    if (begin == end) return;
    claims.emplace_back(MemoryClaim::Use{&node, name, begin, end - begin, writes, root});
  };
  if (input == output && root == node.self().rank) {
    claim(input, false);
  } else if (overlaps) {
    claim({std::min(input.first, output.first), std::max(input.second, output.second)}, true);
  } else {
    claim(input, false);
    claim(output, true);
  }
  return claims;
}

// For a tensor on a device, the claims cover the memory there and not its copy on the host.
Claims claim_memory(const Node& node, const Request& request,
                    const std::optional<DeviceLayout>& device) {
  const Signature& signature = request.signature;
  if (!is_collective(signature.kind) || request.part != Part::kWhole) return {};
  const auto input = device ? device->input_address : reinterpret_cast<uintptr_t>(request.input);
  const auto output = device ? device->output_address : reinterpret_cast<uintptr_t>(request.output);
  const bool is_broadcast = signature.kind == Kind::kBroadcast;
  return claim_memory(node, request.name, {input, input + signature.bytes()},
                      {output, output + request.output_bytes},
                      is_broadcast ? std::optional(signature.root) : std::nullopt);
}

// Submits a copy of `common` for each operand, or none if one of them is refused.
std::vector<std::unique_ptr<Pending>> submit(const NodePointer& node, const Request& common,
                                             const std::vector<Operand>& operands,
                                             bool blocks = false) {
  std::vector<Request> requests(operands.size(), common);
  std::vector<Owners> owners;
  owners.reserve(operands.size());
  std::vector<Claims> claims(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands[i];
    requests[i].name = operand.name;
    requests[i].piece_bytes = operand.device ? operand.device->piece_bytes : 0;
    owners.push_back(attach(requests[i], operand));
    claims[i] = claim_memory(*node, requests[i], operand.device);
  }
  std::vector<std::unique_ptr<Pending>> pending;
  pending.reserve(operands.size());
  for (auto& operation : node->submit(std::move(requests), blocks)) {
    const size_t i = pending.size();
    pending.push_back(std::make_unique<Pending>(node, std::move(operation), std::move(owners[i]),
                                                std::move(claims[i])));
  }
  return pending;
}

std::optional<std::vector<OperationTable::Completion>> next_completions(Node& node) {
  std::vector<OperationTable::Completion> completions;
  bool open = true;
  wait_interruptibly([&](milliseconds slice) {
    open = node.operation_table().wait_for_completions(completions, 100 * slice);
    return !open || !completions.empty();
  });
  return open ? std::optional(completions) : std::nullopt;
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
      .value("ACCESS", Kind::kAccess);
  py::enum_<Op>(module, "Op")
      .value("SUM", Op::kSum)
      .value("AVERAGE", Op::kAverage)
      .value("MIN", Op::kMin)
      .value("MAX", Op::kMax)
      .value("PRODUCT", Op::kProduct)
      .value("BAND", Op::kAnd)
      .value("BOR", Op::kOr)
      .value("BXOR", Op::kXor);
  py::enum_<Part>(module, "Part")
      .value("WHOLE", Part::kWhole)
      .value("TICKET", Part::kTicket)
      .value("SHARD", Part::kShard)
      .value("OTHER", Part::kOther);
  const py::class_<GroupHandle> group(module, "Group");
  const py::class_<HeldClaims> claims(module, "Claims");
}

}  // namespace

void bind_operations(py::module_& module, py::class_<Node, NodePointer>& node_type) {
  bind_types(module);
  bind_pending(module);
  bind_coding(module);
  node_type.def("next_completions", next_completions)
      .def("group",
           [](const Node& node, std::vector<int32_t> ranks) {
             return GroupHandle{std::make_shared<Group>(node.topology(), std::move(ranks))};
           })
      .def("check_open", [](Node& node) { node.operation_table().check_open(); })
      .def("claim",
           [](const Node& node, const std::string& name, AddressRange input, AddressRange output,
              std::optional<int32_t> root) {
             return std::make_unique<HeldClaims>(claim_memory(node, name, input, output, root));
           })
      .def("submit",
           [](const NodePointer& node, const GroupHandle& group, py::handle call,
              const py::object& exchanges, py::handle compression, bool blocks) {
             Request common = read_call(call);
             common.group = group.group;
             if (!compression.is_none()) read_compression(compression, common);
             return submit(node, common, read_operands(exchanges), blocks);
           })
      .def("access", [](const NodePointer& node, const GroupHandle& group, Service service,
                        py::handle address, const py::object& exchanges) {
        Request common = read_slot_address(address);
        common.group = group.group;
        common.spec.service = service;
        return submit(node, common, read_operands(exchanges));
      });
}

}  // namespace bps

#include "tests/fuzz/wire/requests.h"

namespace bps::test {
namespace {

constexpr size_t kPartitionBytes = 4096;

// Picks fp16 on the wire, a threshold, a compressor, or none of these.
void add_lossy_settings(Script& script, Request& request) {
  const uint32_t choice = script.below(3 + kMethodNames.size());
  if (choice == 1) request.wire = {ElementType::kFloat, 16};
  if (choice < 3) return;
  Coding& coding = request.signature.coding.emplace();
  coding.method = static_cast<Method>(choice - 3);
  coding.threshold = coding.method == Method::kNone ? 1 : 0;
  coding.k = 3;
  coding.seed = script.below(2);
  coding.feedback = coding.seed != 0;
  coding.partition_bytes = kPartitionBytes;
}

}  // namespace

Request some_request(Script& script, const Topology& topology) {
  Request request;
  Signature& signature = request.signature;
  signature.kind = static_cast<Kind>(script.below(static_cast<size_t>(Kind::kAccess) + 1));
  if (!is_collective(signature.kind)) signature.kind = Kind::kAccess;
  request.name = std::to_string(script.below(8));
  request.group = std::make_shared<Group>(
      topology, script.one_of<std::vector<int32_t>>({{0, 1, 2}, {2, 0}, {0, 1}}));
  signature.op = static_cast<Op>(script.below(static_cast<size_t>(Op::kCopy)));
  signature.type = script.one_of<ElementType>({{ElementType::kFloat, 32},
                                               {ElementType::kFloat, 16},
                                               {ElementType::kInt, 32},
                                               {ElementType::kInt, 8}});
  signature.shape = {script.one_of({6, 0, 60}), script.one_of({1, 0, 128})};
  request.prescale = request.postscale = 1 + script.below(2);
  if (signature.kind == Kind::kAllReduce) add_lossy_settings(script, request);
  if (signature.kind == Kind::kJoin) signature.shape = {1};
  if (signature.kind == Kind::kAccess) {
    request.spec.service = script.one_of({Service::kRead, Service::kWrite, Service::kDrop});
    request.spec.slot.on_host = script.flag();
    request.partition_bytes = kPartitionBytes;
  }
  return request;
}

Request with_tensors(Request request, int32_t rank, std::deque<Bytes>& tensors) {
  const Kind kind = request.signature.kind;
  int64_t& rows = request.signature.shape[0];
  if (kind == Kind::kAllGather) rows += rank;
  if (kind == Kind::kRows) {
    request.table_rows = 1000;
    for (int64_t row = 0; row < rows; ++row) request.ids.push_back(row * (rank + 1));
  }
  // The first half is zero, so that some chunks are packed.
  Bytes& tensor = tensors.emplace_back(request.signature.bytes());
  if (!tensor.empty()) std::memset(&tensor[tensor.size() / 2], 0x44, tensor.size() / 2);
  request.input = tensor.data();
  if (!is_ragged(kind) && kind != Kind::kReduceScatter && kind != Kind::kRows) {
    request.output = tensor.data();
    request.output_bytes = tensor.size();
  }
  return request;
}

}  // namespace bps::test

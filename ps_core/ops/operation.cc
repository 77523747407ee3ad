#include "ps_core/ops/operation.h"

#include <cmath>
#include <cstring>

#include "ps_core/coding/result_memory.h"
#include "ps_core/coding/threshold.h"
#include "ps_core/kernels/sum.h"
#include "ps_core/protocol/match_request.h"
#include "ps_core/text.h"

namespace bps {
namespace {

using std::to_string;

// A plan lists its blocks, and must fit in one message together with its other fields.
constexpr size_t kMaxBlocks = 24576;

void copy_scaled(DType dtype, const std::byte* source, std::byte* target, size_t size,
                 double factor) {
  if (factor != 1) return scale(dtype, source, target, size, factor);
  if (source != target && size != 0) std::memmove(target, source, size);
}

// Adds the size of `rows` to `bytes`, or throws Garbled above the limit for a result. An empty row
// counts as one byte in that check, so that the number of rows is limited too.
void add_rows(size_t& bytes, uint64_t rows, size_t row_bytes) {
  if (rows > (kMaxResultBytes - bytes) / std::max<size_t>(row_bytes, 1)) throw Garbled();
  bytes += rows * row_bytes;
}

}  // namespace

Operation::Operation(Request request, const Topology& topology, int32_t own_rank)
    : Request(std::move(request)),
      rank(own_rank),
      stored(signature.dtype()),
      bytes(signature.bytes()),
      extent(bytes),
      supplied(piece_bytes == 0 ? bytes : 0) {
  check(topology);
  const Kind kind = signature.kind;
  if (!reduces(kind)) signature.op = Op::kCopy;
  if (kind == Kind::kAllToAll || kind == Kind::kReduceScatter) check_splits();
  if (kind == Kind::kReduceScatter) signature.splits = std::move(splits);
  if (wire) round_for_wire();
  if (kind == Kind::kRows) prepare_rows();
  if (signature.coding) prepare_compression(*signature.coding);
  if (spec.service != Service::kNone) prepare_spec();
  if (!is_ragged(kind)) return;
  // Ranks may differ in their number of rows, so that moves from the signature to the splits.
  if (signature.shape.empty()) signature.shape = {1};
  const int64_t own = std::exchange(signature.shape[0], Signature::kAnyRows);
  if (kind == Kind::kAllGather) {
    splits = {own};
  } else if (splits.empty()) {
    splits.assign(group->size(), own / static_cast<int64_t>(group->size()));
  }
}

void Operation::refuse(const std::string& problem) const {
  throw Failure(Cause::kUsage, quoted(name.substr(0, kMaxNameBytes / 16)) + " " + problem);
}

void Operation::check(const Topology& topology) const {
  const Kind kind = signature.kind;
  if (name.size() > kMaxNameBytes) {
    refuse("starts a name of more than " + to_string(kMaxNameBytes) + " bytes.");
  }
  if (!group->has(rank)) refuse("is for a process set without rank " + to_string(rank) + ".");
  if ((reduces(kind) || kind == Kind::kAccess) && !signature.type.dtype()) {
    refuse("has type " + signature.type.name() +
           ". Sums take float16, bfloat16, float32, float64, int8, uint8, int16, int32 and int64.");
  }
  if (is_bitwise(signature.op) && !is_integer(stored)) {
    refuse("has type " + signature.type.name() + ", but a bitwise operation takes only integers.");
  }
  if (!std::isfinite(prescale) || !std::isfinite(postscale)) {
    refuse("has a scale factor that is not a finite number.");
  }
  if (kind == Kind::kBroadcast && !group->has(signature.root)) {
    refuse("cannot come from root rank " + to_string(signature.root) + ": " +
           (group->size() == topology.ranks() ? "the ranks are 0 to " + to_string(group->size() - 1)
                                              : "it is not in the process set") +
           ".");
  }
  const size_t blocks = group->size() * (kind == Kind::kAllToAll ? group->max_ranks_per_host() : 1);
  if ((is_ragged(kind) || kind == Kind::kRows || !splits.empty()) && blocks > kMaxBlocks) {
    refuse("is among too many ranks for this operation. Use process sets.");
  }
  const bool is_sum = signature.op == Op::kSum || signature.op == Op::kAverage;
  if (kind == Kind::kRows && !is_sum) refuse("is sparse, so its op must be Sum or Average.");
  if ((signature.coding || wire) && kind != Kind::kAllReduce) {
    refuse("cannot be compressed like this. Only an allreduce of a dense tensor can.");
  }
  if (signature.coding && !is_sum) refuse("is compressed, so its op must be Sum or Average.");
  if (signature.coding && is_integer(stored)) {
    refuse("has type " + signature.type.name() + ", but " + signature.coding->text() +
           " loses information, and so takes only floating-point types.");
  }
}

void Operation::check_splits() const {
  if (signature.shape.empty()) refuse("has no dimension to split.");
  const int64_t rows = signature.shape[0];
  const auto members = static_cast<int64_t>(group->size());
  if (splits.empty()) {
    if (signature.kind == Kind::kReduceScatter || rows % members == 0) return;
    refuse("has " + to_string(rows) + " rows, which " + to_string(members) +
           " ranks cannot share equally. Give splits.");
  }
  if (splits.size() != group->size()) {
    refuse("has " + to_string(splits.size()) + " splits for " + to_string(members) + " ranks.");
  }
  int64_t left = rows;
  for (const int64_t split : splits) {
    if (split < 0) refuse("has the negative split " + to_string(split) + ".");
    if (left >= 0) left -= split;
  }
  if (left != 0) {
    refuse("has " + to_string(rows) + " rows, but its splits " + tuple_text(splits) +
           " do not add up to that.");
  }
}

void Operation::round_for_wire() {
  if (!wire || is_integer(stored) || wire->dtype() == stored) return wire.reset();
  signature.type = *wire;
  extent = bytes = on_the_wire(bytes);
  output_bytes = on_the_wire(output_bytes);
  piece_bytes = on_the_wire(piece_bytes);
  supplied = on_the_wire(supplied);
}

void Operation::prepare_rows() {
  if (signature.shape.empty() || signature.shape[0] != static_cast<int64_t>(ids.size())) {
    refuse("has " + to_string(ids.size()) + " row ids for values of shape " +
           tuple_text(signature.shape) + ".");
  }
  if (is_integer(stored) && signature.op == Op::kAverage) {
    refuse("has rows of " + signature.type.name() + ", whose average could overflow. Use Sum.");
  }
  if (signature.row_bytes() > kMaxPartitionBytes) refuse("has rows of more than 64 MiB.");
  if (table_rows < 0) refuse("is for a table of " + to_string(table_rows) + " rows.");
  for (const int64_t id : ids) {
    if (id >= 0 && id < table_rows) continue;
    refuse("has the row id " + to_string(id) + ", which is outside its table of " +
           to_string(table_rows) + " rows.");
  }
  table = std::make_unique<Rows>(std::exchange(ids, {}), input, signature.row_bytes());
  splits = {std::exchange(signature.shape[0], table_rows)};
  spec.service = Service::kMergeRows;
  spec.elements = signature.row_bytes() / size_of(stored);
  spec.table_rows = static_cast<uint64_t>(table_rows);
  partition_bytes = kMaxPartitionBytes;
}

// Cuts the tensor into as few partitions as their limit allows, of about equal size. A small tensor
// is not compressed, but takes this path all the same if it needs its momentum.
void Operation::prepare_compression(const Coding& coding) {
  if (const std::string problem = coding.problem(); !problem.empty())
    refuse("is refused: " + problem);
  const bool is_small = bytes < coding.least_bytes;
  if (coding.method == Method::kNone || bytes == 0 || (is_small && coding.momentum == 0)) return;
  spec.service = Service::kCompress;
  spec.coding = is_small ? Coding() : coding;
  spec.coding.momentum = coding.momentum;
  spec.coding.serial = coding.serial;
  const size_t width = size_of(signature.dtype());
  // A partition's state is kept in float32, and must also stay within the limit.
  const size_t limit = kMaxPartitionBytes / std::max(width, sizeof(float));
  const size_t longest = std::clamp<size_t>(coding.partition_bytes / width, 1, limit);
  const size_t elements = bytes / width;
  const size_t partitions = (elements + longest - 1) / longest;
  partition_bytes = (elements + partitions - 1) / partitions * width;
  if (spec.coding.selects() && coding.k > static_cast<double>(elements)) {
    refuse("has " + to_string(elements) + " elements, fewer than the k of " + coding.text() + ".");
  }
}

void Operation::prepare_spec() {
  spec.dtype = signature.dtype();
  spec.slot.tensor = mixed(hash_of(group->key(), name), spec.coding.serial);
  if (signature.op == Op::kAverage) spec.divisor = static_cast<uint32_t>(group->size());
  if (!std::isfinite(spec.learning_rate)) refuse("has a learning rate that is not finite.");
  if (partition_bytes == 0 || partition_bytes > kMaxPartitionBytes ||
      partition_bytes % size_of(spec.dtype) != 0) {
    refuse("cannot be cut into partitions of " + to_string(partition_bytes) + " bytes.");
  }
}

std::vector<Block> Operation::own_blocks() const {
  std::vector<Block> blocks;
  for (size_t i = 0; i < splits.size() && (is_ragged(signature.kind) || table != nullptr); ++i) {
    const int32_t to = signature.kind == Kind::kAllToAll ? group->ranks()[i] : Block::kEverybody;
    if (splits[i] != 0) blocks.push_back({rank, to, static_cast<uint64_t>(splits[i])});
  }
  return blocks;
}

void Operation::make_room(const std::vector<Block>& blocks) {
  if (table != nullptr) {
    const size_t row_bytes = sizeof(int64_t) + signature.row_bytes();
    extent = 0;
    for (const Block& block : blocks) add_rows(extent, block.rows, row_bytes);
    // However many ranks have a row, it comes back once.
    return table->make_room(std::min<size_t>(extent / row_bytes, spec.table_rows) * row_bytes);
  }
  size_t needed = bytes;
  if (is_ragged(signature.kind)) {
    received.assign(group->size(), 0);
    for (const Block& block : blocks) {
      if (!group->has(block.from)) throw Garbled();
      if (block.to != rank && block.to != Block::kEverybody) continue;
      received[group->index_of(block.from)] = static_cast<int64_t>(block.rows);
    }
    // The count of this rank's own rows sets the length of a copy from its input, so check it.
    const size_t own = group->index_of(rank);
    if (received[own] != splits[signature.kind == Kind::kAllToAll ? own : 0]) throw Garbled();
    needed = 0;
    for (const int64_t count : received) {
      add_rows(needed, static_cast<uint64_t>(count), signature.row_bytes());
    }
  } else if (signature.kind == Kind::kReduceScatter) {
    received = {signature.rows_for(group->index_of(rank), group->size())};
    needed = static_cast<size_t>(received[0]) * signature.row_bytes();
  }
  if (std::exchange(output_bytes, needed) != needed) {
    own_output = take_result_memory(needed);
    output = own_output.get();
  } else if (piece_bytes != 0) {
    unfilled = std::vector<std::atomic<size_t>>((needed + piece_bytes - 1) / piece_bytes);
    for (size_t i = 0; i < unfilled.size(); ++i) {
      unfilled[i] = std::min(piece_bytes, needed - i * piece_bytes);
    }
  }
}

size_t Operation::own_part() const {
  if (signature.kind != Kind::kReduceScatter) return 0;
  int64_t rows = 0;
  for (size_t i = group->index_of(rank); i != 0; --i) {
    rows += signature.rows_for(i - 1, group->size());
  }
  return static_cast<size_t>(rows) * signature.row_bytes();
}

void Operation::read_input(size_t offset, size_t size, std::byte* target) const {
  const DType sent = signature.dtype();
  const std::byte* source = input + offset / size_of(sent) * size_of(stored);
  if (wire) convert(stored, std::exchange(source, target), sent, target, size / size_of(sent));
  copy_scaled(sent, source, target, size, prescale);
  if (threshold() != 0) clear_small_blocks(sent, target, size, threshold());
}

void Operation::write_output(size_t offset, size_t size, const std::byte* source) const {
  const DType sent = signature.dtype();
  const size_t elements = size / size_of(sent);
  std::byte* target = output + offset / size_of(sent) * size_of(stored);
  if (wire) convert(sent, std::exchange(source, target), stored, target, elements);
  copy_scaled(stored, source, target, elements * size_of(stored), postscale);
}

}  // namespace bps

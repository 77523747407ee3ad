#include "ps_core/data/operation.h"

#include <cmath>
#include <cstring>

#include "ps_core/data/result_memory.h"
#include "ps_core/kernels/sum.h"
#include "ps_core/text.h"

namespace bps {
namespace {

using std::to_string;

constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kMaxBlocks = 24576;  // With its other fields, a plan must fit in one message.

void copy_scaled(DType dtype, const std::byte* source, std::byte* target, size_t size,
                 double factor) {
  if (factor != 1) return scale(dtype, source, target, size, factor);
  if (source != target && size != 0) std::memmove(target, source, size);
}

}  // namespace

Operation::Operation(Request request, const Topology& topology, int32_t own_rank)
    : Request(std::move(request)),
      rank(own_rank),
      bytes(signature.bytes()),
      supplied(piece_bytes == 0 ? bytes : 0) {
  check(topology);
  const Kind kind = signature.kind;
  if (!reduces(kind)) signature.op = Op::kCopy;
  if (kind == Kind::kAllToAll || kind == Kind::kReduceScatter) check_splits();
  if (kind == Kind::kReduceScatter) signature.splits = std::move(splits);
  if (!is_ragged(kind)) return;
  if (signature.shape.empty()) signature.shape = {1};
  const int64_t rows = std::exchange(signature.shape[0], Signature::kAnyRows);
  if (kind == Kind::kAllGather) {
    splits = {rows};
  } else if (splits.empty()) {
    splits.assign(group->size(), rows / static_cast<int64_t>(group->size()));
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
  if (reduces(kind) && !signature.type.dtype()) {
    refuse("has type " + signature.type.name() +
           ". Sums take float16, bfloat16, float32, float64, int8, uint8, int32 and int64.");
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
  const size_t blocks = group->size() * (kind == Kind::kAllToAll ? group->most_on_a_host() : 1);
  if ((is_ragged(kind) || !splits.empty()) && blocks > kMaxBlocks) {
    refuse("is among too many ranks for this operation. Use process sets.");
  }
  if (!is_collective(kind) && server >= topology.sites().size() - topology.hosts()) {
    refuse("is for server " + to_string(server) + ", which does not exist.");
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

std::vector<Block> Operation::own_blocks() const {
  std::vector<Block> blocks;
  for (size_t i = 0; i < splits.size() && is_ragged(signature.kind); ++i) {
    const int32_t to = signature.kind == Kind::kAllGather ? Block::kEverybody : group->ranks()[i];
    if (splits[i] != 0) blocks.push_back({rank, to, static_cast<uint64_t>(splits[i])});
  }
  return blocks;
}

void Operation::make_room(const std::vector<Block>& blocks) {
  size_t needed = bytes;
  if (is_ragged(signature.kind)) {
    received.assign(group->size(), 0);
    for (const Block& block : blocks) {
      if (!group->has(block.from)) throw Garbled();
      if (block.to != rank && block.to != Block::kEverybody) continue;
      received[group->index_of(block.from)] = static_cast<int64_t>(block.rows);
    }
    needed = 0;
    for (const int64_t rows : received) needed += static_cast<size_t>(rows) * signature.row_bytes();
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
  copy_scaled(signature.dtype(), input + offset, target, size, prescale);
}

void Operation::write_output(size_t offset, size_t size, const std::byte* source) const {
  copy_scaled(signature.dtype(), source, output + offset, size, postscale);
}

}  // namespace bps

// One call of one rank: what it asks for, and how far it has come.
#pragma once

#include <atomic>
#include <memory>

#include "ps_core/coding/rows.h"
#include "ps_core/data/group.h"
#include "ps_core/data/signature.h"
#include "ps_core/failure.h"

namespace bps {

constexpr size_t kMaxNameBytes = 4096;

struct Request {
  std::string name;
  Signature signature;  // With the input's own shape.
  std::shared_ptr<const Group> group;
  std::vector<int64_t> splits;  // Rows for each member of an all-to-all or a reduce-scatter.
  // The caller keeps both valid until the operation is done. They overlap only where a byte of the
  // result replaces its own input. If the result has another size, it gets memory of its own.
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  size_t output_bytes = 0;
  int64_t priority = 0;  // Higher goes first.
  double prescale = 1;
  double postscale = 1;
  // Unless this is 0, the input is still being written, and the output is wanted in such pieces.
  size_t piece_bytes = 0;
  uint32_t server = 0;  // These two are for a put or a get.
  uint64_t key = 0;
  std::optional<ElementType> wire;  // What a sum's floats are rounded to on their way.
  std::vector<int64_t> ids;         // Of the input's rows in a table,
  int64_t table_rows = 0;           // which has so many.
  // An access gives the service, the slot's field and side, the serial and the partitions' size.
  // A compressed sum gives only the learning rate and the loss scale.
  Recipe recipe;
  size_t partition_bytes = 0;
};

struct Operation : Request {
  // Throws if the request makes no sense.
  Operation(Request request, const Topology& topology, int32_t own_rank);

  std::vector<Block> own_blocks() const;
  // Settles `output` and `received`, given at least the blocks that come to this rank.
  void make_room(const std::vector<Block>& blocks);
  size_t on_the_wire(size_t tensor_bytes) const {
    return tensor_bytes / size_of(stored) * size_of(signature.dtype());
  }
  size_t own_part() const;  // Where in the input a reduce-scatter's result for this rank starts.
  double threshold() const { return signature.coding ? signature.coding->threshold : 0; }
  bool sends_as_it_is() const { return prescale == 1 && !wire && threshold() == 0; }
  bool receives_as_it_is() const { return postscale == 1 && !wire; }
  // These copy, and apply the factor, the rounding and the threshold.
  void read_input(size_t offset, size_t size, std::byte* target) const;
  void write_output(size_t offset, size_t size, const std::byte* source) const;

  const int32_t rank;
  const DType stored;  // The tensor's own type. Sizes and offsets count bytes of the signature's.
  size_t bytes;        // Of the input.
  size_t extent;       // What parcels are cut from: the input, or as much as all ranks' rows.
  std::unique_ptr<Rows> table;
  uint64_t sequence = 0;
  double submitted_at = 0;
  std::atomic<size_t> supplied;      // So much of the input is there.
  std::atomic<bool> matched{false};  // Every rank has submitted it.
  std::atomic<bool> unwanted{false};
  std::atomic<bool> patient{false};  // It cannot stall before somebody waits for it.
  std::atomic<bool> crossed{false};  // A rank that it needs waits for something else, or has left.
  std::atomic<size_t> lanes_left{1};

  // These are written before any result is.
  std::vector<int64_t> received;  // Rows: from each member if it is ragged, or of a scatter.
  std::shared_ptr<std::byte> own_output;
  std::vector<std::atomic<size_t>> unfilled;  // The bytes that each piece of the output lacks.

  // The ledger writes these under its lock. Anybody may read the first two once it is done.
  std::optional<Failure> failure;
  bool withdrawn = false;
  std::atomic<bool> done{false};
  std::atomic<double> awaited_since{0};
  uint64_t ticket = 0;
  struct Progress {  // For the rank's Activity.
    uint64_t step = 0;
    uint64_t plan = 0;
    double planned_at = 0;
    bool is_needed = false;
    bool is_recorded = false;
  } progress;

 private:
  [[noreturn]] void refuse(const std::string& problem) const;
  void check(const Topology& topology) const;
  void check_splits() const;
  void round_for_wire();
  void prepare_rows();
  void prepare_compression(const Coding& coding);
  void prepare_recipe();
};

}  // namespace bps

// Request and Operation: one tensor of one call on one rank, and how far its exchange has come.
//
// The caller's thread builds an operation. From its submission on, the I/O threads work on it, and
// the caller reads the result once `done` is set. The fields below say who may write which.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>

#include "ps_core/coding/rows.h"
#include "ps_core/failure.h"
#include "ps_core/protocol/signature.h"
#include "ps_core/topology/group.h"

namespace bps {

constexpr size_t kMaxNameBytes = 4096;

// A local stage makes several operations of one call. Reports count only its ticket, and the stage
// itself keeps other calls away from the tensor's memory.
enum class Part : uint8_t {
  kWhole,   // A call that passes no local stage.
  kTicket,  // The few bytes by which the ranks match a call.
  kShard,   // One rank's share of a sum for which all hosts use their links.
  kOther,
};

inline bool counts_as_call(Part part) { return part == Part::kWhole || part == Part::kTicket; }

// What the caller asks for.
struct Request {
  std::string name;
  // The name contains a count of calls, so the same tensor has another name in the next step.
  bool has_numbered_name = false;
  std::string label;    // If it is not empty, reports show it in place of the name. It is not sent.
  Signature signature;  // Its shape is the input's, until Operation's constructor generalises it.
  Part part = Part::kWhole;
  std::shared_ptr<const Group> group;
  std::vector<int64_t> splits;  // The rows for each member of an all-to-all or a reduce-scatter.

  // The caller keeps both valid until the operation is done. They may overlap only where a byte of
  // the result replaces its own input. A result of another size gets memory from the core.
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  size_t output_bytes = 0;
  const Slab* slab = nullptr;  // Input and output may lie in this. The node sets it.
  // Not 0 for a tensor that is staged from a device. Its input arrives gradually, by Node::supply,
  // and the caller hears of each piece of this size that is final in the output.
  size_t piece_bytes = 0;

  int64_t priority = 0;  // Higher goes first.
  double prescale = 1;
  double postscale = 1;
  std::optional<ElementType> wire;  // The 16-bit type in which a sum's floats travel, if any.

  // For a sum of rows: the id of each row of the input, and the number of rows in the table.
  std::vector<int64_t> ids;
  int64_t table_rows = 0;

  // For an access to slots, the caller sets the service, the slot's field and side, the serial and
  // `partition_bytes`. For a compressed sum, it sets only the learning rate and the loss scale.
  // Operation's constructor fills in the rest.
  ChunkSpec spec;
  size_t partition_bytes = 0;
};

// A checked request, and its progress. Sizes and offsets count bytes of the signature's type, which
// is narrower than the tensor's if `wire` is set.
struct Operation : Request {
  // Throws a Failure for the user if the request is invalid.
  Operation(Request request, const Topology& topology, int32_t own_rank);

  // The rows that this rank sends in a gather, an all-to-all or a sum of rows.
  std::vector<Block> own_blocks() const;
  // Sets `received`, and allocates the output if the caller's does not fit. `blocks` must include
  // all that come to this rank. Throws Garbled if they contradict the operation.
  void make_room(const std::vector<Block>& blocks);
  // Converts a size in the tensor's own type to the size in the signature's type.
  size_t on_the_wire(size_t tensor_bytes) const {
    return tensor_bytes / size_of(stored) * size_of(signature.dtype());
  }
  // The offset in the whole sum at which this rank's rows of a reduce-scatter start.
  size_t own_part() const;
  const std::string& shown_name() const { return label.empty() ? name : label; }
  double threshold() const { return signature.coding ? signature.coding->threshold : 0; }

  // Whether a van may use the tensor's memory directly. Otherwise the next two must copy it.
  bool sends_as_it_is() const { return prescale == 1 && !wire && threshold() == 0; }
  bool receives_as_it_is() const { return postscale == 1 && !wire; }
  // Copies from the input: rounds to the wire's type, prescales, and applies the threshold.
  void read_input(size_t offset, size_t size, std::byte* target) const;
  // Copies to the output: converts back to the tensor's type, and postscales.
  void write_output(size_t offset, size_t size, const std::byte* source) const;

  // These are set by the submission, and constant afterwards.
  const int32_t rank;
  const DType stored;  // The tensor's own type.
  size_t bytes;        // The input's size.
  // The range that is cut into encoded chunks: the input's size. For a sum of rows, make_room sets
  // it to the size of all ranks' rows.
  size_t extent;
  std::unique_ptr<Rows> table;  // Only for a sum of rows.
  uint64_t sequence = 0;        // Its number among this rank's operations.
  double submitted_at = 0;

  // Any thread may read and write these.
  std::atomic<size_t> supplied;       // How many bytes of the input are ready.
  std::atomic<bool> matched{false};   // Every rank has submitted the operation.
  std::atomic<bool> unwanted{false};  // The caller has asked to withdraw it.
  // Its time towards a stall counts from the first wait for it, and not from its submission.
  std::atomic<bool> stalls_only_if_awaited{false};
  // A rank that has yet to submit it waits for another operation, or has left.
  std::atomic<bool> deadlocked{false};
  std::atomic<double> stall_limit{0};  // In seconds. It replaces the job's limit if it is longer.
  std::atomic<size_t> io_threads_left{1};  // Those that have yet to finish their part.

  // make_room sets these, before any part of the result is written.
  // The rows from each member of a gather or an all-to-all, or this rank's of a reduce-scatter.
  std::vector<int64_t> received;
  std::shared_ptr<std::byte> own_output;      // The output, if the core has allocated it.
  std::vector<std::atomic<size_t>> unfilled;  // The bytes that each piece of the output lacks.

  // The operation table writes these under its lock. Any thread may read `failure` and `withdrawn`
  // once `done` is set.
  std::optional<Failure> failure;
  bool withdrawn = false;
  std::atomic<bool> done{false};
  std::condition_variable ended;         // Wakes only the threads that wait for this operation.
  std::atomic<double> awaited_since{0};  // 0 until somebody needs the result.
  uint64_t callback_id = 0;              // 0 unless Python follows its completions.
  struct Progress {                      // What the rank's Activity keeps about the operation.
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
  void prepare_spec();
};

}  // namespace bps

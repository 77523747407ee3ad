// The packer sends and receives an endpoint's pushes and results, each in the best form for its
// link. packing/packed_chunk.h has the forms.
//
// Runs of zeros are always left out. The plane code is used on a link through the network, and only
// while both of its ends have the time for it. Each push and result says whether its sender has.
// *Coded* always means the plane code. An *encoded* chunk is another thing: one with a ChunkSpec.
//
// Each I/O thread owns one packer.
#pragma once

#include <optional>
#include <unordered_set>

#include "ps_core/endpoint/mesh.h"
#include "ps_core/packing/zero_runs.h"
#include "ps_core/schedule/cpu_budget.h"

namespace bps {

// The values of BYTEPS_LOSSLESS: when this process has time for the plane code.
enum class Lossless : uint8_t { kAuto, kOn, kOff };

// A chunk on its way out. Each of its forms is made when a link first needs it, and only once.
class OutgoingChunk {
 public:
  // A chunk that travels as it is.
  explicit OutgoingChunk(Buffer bytes = {}) : lines_{{bytes.size(), {}}, std::move(bytes)} {}
  OutgoingChunk(Lines lines, DType dtype) : lines_(std::move(lines)), dtype_(dtype) {}
  // A chunk that may be packed, unless it is too large for one message.
  static OutgoingChunk of(const Buffer& dense, DType dtype, Pool& pool);
  // The same for an encoded chunk. What a compressor has written travels as it is.
  static OutgoingChunk of_encoded(const Buffer& bytes, const ChunkSpec& spec, Pool& pool);
  // A chunk in the form in which it has arrived with that header.
  static OutgoingChunk as_received(const Header& header, const Buffer& payload);

  // Makes the coded form from `sum`, whose quotient by `divisor` the chunk's values are.
  void code_as_sum(Buffer sum, uint32_t divisor) {
    sum_ = std::move(sum);
    divisor_ = divisor;
  }
  const Lines& lines() const { return lines_; }

 private:
  friend class Packer;

  Lines lines_;
  DType dtype_ = DType::kUInt8;
  Buffer sum_;
  uint32_t divisor_ = 1;
  // The two packed forms. An empty buffer means that the form gains nothing.
  std::optional<Buffer> without_zeros_;
  std::optional<Buffer> coded_;
  std::optional<Buffer> shared_;  // A result's values, as the network's van wants them.
};

class Packer {
 public:
  Packer(Mesh& mesh, Pool& pool, Lossless lossless);

  // Whether the link to that endpoint uses the plane code now.
  bool codes_for(uint32_t endpoint) const;
  void send(uint32_t endpoint, Header header, OutgoingChunk& chunk);
  // Reads a push or a result. `preferred` is as for unpack(). Throws Garbled.
  Lines receive(uint32_t from, const Header& header, const Buffer& payload,
                const Buffer& preferred = {});
  // Call this when a chunk starts after a pause, so that the CPU budget leaves the pause out.
  void end_pause();

 private:
  bool has_time() const;
  // The packed form for that endpoint, or an empty buffer.
  Buffer packed_for(uint32_t endpoint, OutgoingChunk& chunk);
  Buffer unpacked_for(uint32_t endpoint, const Header& header, OutgoingChunk& chunk) const;
  void count(uint32_t endpoint, const Lines& lines, size_t link_bytes);

  Mesh& mesh_;
  Pool& pool_;
  Lossless lossless_;
  CpuBudget budget_;
  std::unordered_set<uint32_t> busy_peers_;  // Those whose last message said that they lack time.
};

}  // namespace bps

#include "ps_core/endpoint/packer.h"

#include "ps_core/kernels/planes.h"
#include "ps_core/packing/packed_chunk.h"
#include "ps_core/telemetry/process.h"
#include "ps_core/thread.h"

namespace bps {

OutgoingChunk OutgoingChunk::of(const Buffer& dense, DType dtype, Pool& pool) {
  if (dense.size() > kMaxPayload) return OutgoingChunk(dense);
  return {Lines::without_zeros(dense, pool), dtype};
}

OutgoingChunk OutgoingChunk::of_encoded(const Buffer& bytes, const ChunkSpec& spec, Pool& pool) {
  return spec.service == Service::kCompress ? OutgoingChunk(bytes) : of(bytes, spec.dtype, pool);
}

OutgoingChunk OutgoingChunk::as_received(const Header& header, const Buffer& payload) {
  OutgoingChunk chunk(payload);
  if (Packing::of(header).is_packed) chunk.without_zeros_ = payload;
  return chunk;
}

Packer::Packer(Mesh& mesh, Pool& pool, Lossless lossless)
    : mesh_(mesh), pool_(pool), lossless_(lossless), budget_(plane_kernels().front().speed) {}

bool Packer::has_time() const {
  return lossless_ == Lossless::kAuto ? budget_.has_time() : lossless_ == Lossless::kOn;
}

bool Packer::codes_for(uint32_t endpoint) const {
  return has_time() && mesh_.traffic_with(endpoint) != nullptr && busy_peers_.count(endpoint) == 0;
}

Buffer Packer::packed_for(uint32_t endpoint, OutgoingChunk& chunk) {
  const Lines& lines = chunk.lines_;
  if (codes_for(endpoint)) {
    if (!chunk.coded_) {
      const Lines values{lines.present, chunk.divisor_ == 1 ? lines.values : chunk.sum_};
      chunk.coded_ = pack_coded(values, chunk.dtype_, chunk.divisor_, pool_);
    }
    if (!chunk.coded_->empty()) return *chunk.coded_;
  }
  if (!chunk.without_zeros_) chunk.without_zeros_ = pack_lines(lines, pool_);
  return *chunk.without_zeros_;
}

// A result goes to every host, and may lie in this rank's tensor.
Buffer Packer::unpacked_for(uint32_t endpoint, const Header& header, OutgoingChunk& chunk) const {
  const Buffer& values = chunk.lines_.values;
  if (header.message != Message::kResult || mesh_.traffic_with(endpoint) == nullptr) return values;
  if (!chunk.shared_) chunk.shared_ = mesh_.share_on_network(values);
  return *chunk.shared_;
}

void Packer::send(uint32_t endpoint, Header header, OutgoingChunk& chunk) {
  Buffer payload = packed_for(endpoint, chunk);
  Packing{/*is_packed=*/!payload.empty(), has_time()}.write(header);
  if (payload.empty()) payload = unpacked_for(endpoint, header, chunk);
  count(endpoint, chunk.lines_, payload.size());
  mesh_.send(endpoint, header, std::move(payload));
}

Lines Packer::receive(uint32_t from, const Header& header, const Buffer& payload,
                      const Buffer& preferred) {
  const Packing packing = Packing::of(header);
  if (packing.sender_has_time) {
    busy_peers_.erase(from);
  } else {
    busy_peers_.insert(from);
  }
  Lines lines =
      packing.is_packed ? unpack(payload, header.dtype, pool_, preferred) : Lines::all_of(payload);
  count(from, lines, payload.size());
  return lines;
}

void Packer::end_pause() { budget_.skip_to(now()); }

void Packer::count(uint32_t endpoint, const Lines& lines, size_t link_bytes) {
  Traffic::Counters* traffic = mesh_.traffic_with(endpoint);
  if (traffic == nullptr) return;
  traffic->saved.add(lines.present.dense_bytes - link_bytes);
  if (lossless_ != Lossless::kAuto) return;
  budget_.count(lines.values.size(), now());
  if (budget_.is_due()) budget_.review(own_thread_use());
}

}  // namespace bps

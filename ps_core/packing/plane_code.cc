#include "ps_core/packing/plane_code.h"

#include <algorithm>
#include <cstring>

#include "ps_core/coding/vectors.h"
#include "ps_core/packing/code_tables.h"
#include "transports/van.h"

namespace bps {
namespace {

// A segment's planes fit in a core's own cache, and the number of their escapes in a uint16.
constexpr size_t kSegmentElements = 16384;
// How deeply planes may nest. This bounds the decoder's work and its stack.
constexpr unsigned kMaxDepth = 6;

// The byte ahead of a plane is one of these, or the number of bits in each of its codes.
constexpr uint8_t kConstantPlane = 0;
constexpr uint8_t kRawPlane = 8;

size_t bitmap_bytes(size_t count) { return (count + 7) / 8; }

// Memory for several arrays of `size` bytes each, with the padding that the kernels need.
class Scratch {
 public:
  Scratch(Pool& pool, size_t arrays, size_t size)
      : stride_((size / kPlanePadding + 2) * kPlanePadding), memory_(pool.take(arrays * stride_)) {}
  std::byte* operator[](size_t array) const { return memory_.data() + array * stride_; }

 private:
  size_t stride_;
  Buffer memory_;
};

// A CodedPlane, with memory for its bitmaps and escapes.
struct OwnedCodes : CodedPlane {
  OwnedCodes(Pool& pool, std::byte* bytes, size_t size, unsigned code_bits)
      : CodedPlane{size, bytes, code_bits, {}, {}, nullptr},
        bitmap_memory(pool, bits, bitmap_bytes(count)),
        escape_memory(pool, 1, count) {
    for (unsigned bit = 0; bit < bits; ++bit) bitmaps[bit] = bitmap_memory[bit];
    escapes = escape_memory[0];
  }

  Scratch bitmap_memory;
  Scratch escape_memory;
};

// Calls `visit` with each segment of `floats`, and memory for its planes.
template <typename Visit>
void for_segments(DType dtype, const Buffer& floats, Pool& pool, Visit visit) {
  const size_t count = floats.size() / size_of(dtype);
  const Scratch planes(pool, planes_of(dtype), std::min(count, kSegmentElements));
  SplitFloats segment{dtype, 0, nullptr, {}};
  for (size_t i = 0; i < planes_of(dtype); ++i) segment.planes[i] = planes[i];
  for (size_t at = 0; at < count; at += kSegmentElements) {
    segment.count = std::min(count - at, kSegmentElements);
    segment.floats = floats.data() + at * size_of(dtype);
    visit(segment);
  }
}

class PlaneWriter {
 public:
  PlaneWriter(const Buffer& room, Pool& pool, const PlaneKernel& kernel)
      : room_(room), pool_(pool), kernel_(kernel) {}

  // It exceeds the room's size if something has not fitted.
  size_t size() const { return size_; }

  void write(std::byte* plane, size_t count, unsigned depth = 0) {
    if (write_if_constant(plane, count)) return;
    const CodeTables tables(plane, count);
    write_through(tables, 0, plane, count, depth);
  }

 private:
  bool write_if_constant(const std::byte* plane, size_t count) {
    if (count == 0 || std::memcmp(plane, plane + 1, count - 1) != 0) return false;
    put(kConstantPlane);
    put(*plane);
    return true;
  }

  // `rank` is that of the commonest byte that no earlier table has taken out of the plane.
  void write_through(const CodeTables& tables, size_t rank, std::byte* plane, size_t count,
                     unsigned depth) {
    const unsigned bits = tables.bits_from(rank);
    if (bits == 0 || depth == kMaxDepth || count == 0) return write_raw(plane, count);
    OwnedCodes coded(pool_, plane, count, bits);
    const size_t symbols = symbols_of(bits);
    for (size_t i = 0; i < symbols; ++i) coded.symbols[1 + i] = tables.symbol(rank + i);
    const size_t escapes = kernel_.encode(coded);
    put(static_cast<uint8_t>(bits));
    append(coded.symbols + 1, symbols);
    for (unsigned bit = 0; bit < bits; ++bit) {
      // Only a single bitmap is ever lopsided enough to be worth coding.
      if (bits == 1 && 8 * escapes < count) {
        write(coded.bitmaps[bit], bitmap_bytes(count), depth + 1);
      } else {
        write_raw(coded.bitmaps[bit], bitmap_bytes(count));
      }
    }
    put(static_cast<uint16_t>(escapes));
    if (write_if_constant(coded.escapes, escapes)) return;
    write_through(tables, rank + symbols, coded.escapes, escapes, depth + 1);
  }

  void write_raw(const std::byte* plane, size_t count) {
    put(kRawPlane);
    append(plane, count);
  }
  template <typename T>
  void put(T value) {
    append(&value, sizeof value);
  }
  void append(const void* bytes, size_t size) {
    if (size_ + size <= room_.size()) std::memcpy(room_.data() + size_, bytes, size);
    size_ += size;
  }

  const Buffer& room_;
  Pool& pool_;
  const PlaneKernel& kernel_;
  size_t size_ = 0;
};

class PlaneReader {
 public:
  PlaneReader(const Buffer& code, Pool& pool, const PlaneKernel& kernel)
      : code_(code), pool_(pool), kernel_(kernel) {}

  bool is_at_end() const { return position_ == code_.size(); }

  void read(std::byte* plane, size_t count, unsigned depth = 0) {
    const auto form = load<uint8_t>(take(1));
    if (form == kRawPlane) {
      std::memcpy(plane, take(count), count);
    } else if (form == kConstantPlane) {
      std::memset(plane, load<uint8_t>(take(1)), count);
    } else if (form <= kMaxCodeBits && depth < kMaxDepth) {
      read_coded(OwnedCodes(pool_, plane, count, form), depth);
    } else {
      throw Garbled();
    }
  }

 private:
  void read_coded(OwnedCodes coded, unsigned depth) {
    std::memcpy(coded.symbols + 1, take(symbols_of(coded.bits)), symbols_of(coded.bits));
    for (unsigned bit = 0; bit < coded.bits; ++bit) {
      read(coded.bitmaps[bit], bitmap_bytes(coded.count), depth + 1);
    }
    const size_t escapes = load<uint16_t>(take(sizeof(uint16_t)));
    if (escapes > coded.count) throw Garbled();
    read(coded.escapes, escapes, depth + 1);
    if (kernel_.decode(coded) != escapes) throw Garbled();
  }

  const std::byte* take(size_t size) {
    if (size > code_.size() - position_) throw Garbled();
    return code_.data() + std::exchange(position_, position_ + size);
  }

  const Buffer& code_;
  Pool& pool_;
  const PlaneKernel& kernel_;
  size_t position_ = 0;
};

}  // namespace

std::optional<size_t> PlaneCode::encode(const Buffer& floats, const Buffer& room) const {
  if (floats.size() % size_of(dtype_) != 0) return std::nullopt;
  PlaneWriter writer(room, pool_, kernel_);
  for_segments(dtype_, floats, pool_, [&](const SplitFloats& segment) {
    kernel_.split(segment);
    for (size_t i = 0; i < planes_of(dtype_); ++i) writer.write(segment.planes[i], segment.count);
  });
  return writer.size() <= room.size() ? std::optional(writer.size()) : std::nullopt;
}

void PlaneCode::decode(const Buffer& code, const Buffer& floats) const {
  if (floats.size() % size_of(dtype_) != 0) throw Garbled();
  PlaneReader reader(code, pool_, kernel_);
  for_segments(dtype_, floats, pool_, [&](const SplitFloats& segment) {
    for (size_t i = 0; i < planes_of(dtype_); ++i) reader.read(segment.planes[i], segment.count);
    kernel_.merge(segment);
  });
  if (!reader.is_at_end()) throw Garbled();
}

}  // namespace bps

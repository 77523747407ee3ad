// The vector loops of the lossless code for floats. packing/plane_code.h explains that code.
//
// Any thread may call these functions. Every kernel writes the same bytes.
#pragma once

#include <vector>

#include "ps_core/kernels/dtype.h"

namespace bps {

// A kernel works on whole vectors. So it may touch this many bytes beyond the end of a plane, a
// bitmap or a list of escapes. It never goes beyond the end of the floats.
constexpr size_t kPlanePadding = 64;
constexpr size_t kMaxPlanes = 4;
constexpr unsigned kMaxCodeBits = 4;

// How many planes a type is split into, or 0 if it has none. A plane has one byte of each element:
//
//   float32    the exponent, the sign with 7 bits of the mantissa, and the mantissa's other 2 bytes
//   bfloat16   the first two of those
//   float16    the exponent, the sign with 2 bits of the mantissa, and the mantissa's low byte
constexpr size_t planes_of(DType dtype) {
  return dtype == DType::kFloat32    ? 4
         : dtype == DType::kFloat16  ? 3
         : dtype == DType::kBFloat16 ? 2
                                     : 0;
}

// NOLINTBEGIN(modernize-avoid-c-arrays): see vector.h.

// Some floats, and their planes.
struct SplitFloats {
  DType dtype;
  size_t count;
  std::byte* floats;  // No alignment is needed.
  std::byte* planes[kMaxPlanes];
};

// A plane, and the codes of `bits` bits that stand for its bytes. Code c stands for symbols[c].
// Code 0 is the *escape*: its byte is the next one in `escapes`.
struct CodedPlane {
  size_t count;
  std::byte* plane;
  unsigned bits;                        // From 1 to kMaxCodeBits.
  uint8_t symbols[1U << kMaxCodeBits];  // symbols[0] must be 0.
  std::byte* bitmaps[kMaxCodeBits];     // Bit i of bitmaps[b] is bit b of byte i's code.
  std::byte* escapes;                   // It must have room for `count` bytes.
};

// NOLINTEND(modernize-avoid-c-arrays)

struct PlaneKernel {
  const char* name;
  // Roughly how many bytes of floats one core codes, or decodes, in a second.
  double speed;
  void (*split)(const SplitFloats&);  // Writes the planes.
  void (*merge)(const SplitFloats&);  // Writes the floats.
  // These two return the number of escapes.
  size_t (*encode)(const CodedPlane&);  // Writes the bitmaps and the escapes.
  size_t (*decode)(const CodedPlane&);  // Writes the plane.
};

// The kernels that this processor can run, fastest first.
const std::vector<PlaneKernel>& plane_kernels();

// Use these only through plane_kernels(), which knows what this processor has.
extern const PlaneKernel kPortablePlanes;
extern const PlaneKernel kAvx2Planes;
extern const PlaneKernel kAvx512Planes;
extern const PlaneKernel kNeonPlanes;

}  // namespace bps

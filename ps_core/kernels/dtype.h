// DType: the element types that can be summed. The numbers go on the wire, and floats come first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bps {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  kInt16
};

constexpr size_t kDTypes = 9;

constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8; }
constexpr bool is_16_bit_float(DType dtype) { return dtype <= DType::kBFloat16; }

constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
    case DType::kUInt8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    default:
      return 8;
  }
}

}  // namespace bps

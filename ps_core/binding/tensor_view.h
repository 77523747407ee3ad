// TensorView: the memory, type and shape of a DLPack capsule, or of any Python object that has the
// buffer protocol. Make and destroy a view only with the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/protocol/signature.h"

namespace bps {

struct TensorView {
  // The buffer protocol has no format for bfloat16, so the caller gives a buffer's type as one of
  // DLPack's codes. Throws a Failure unless the tensor is contiguous and in CPU memory.
  TensorView(const pybind11::object& tensor, uint8_t buffer_type_code, bool writable);

  pybind11::object owner;  // Keeps the memory alive and at its address.
  std::byte* data = nullptr;
  ElementType type;
  std::vector<int64_t> shape;

 private:
  void read_capsule();
  void read_buffer(uint8_t type_code, bool writable);
};

}  // namespace bps

// The memory of a Python object: a DLPack capsule, or anything with the buffer protocol.
#pragma once

#include <pybind11/pybind11.h>

#include "ps_core/data/signature.h"

namespace bps {

struct TensorView {
  // A buffer does not say what its elements are in a way that covers bfloat16, so the caller does.
  TensorView(const pybind11::object& tensor, uint8_t buffer_type_code, bool writable);

  pybind11::object owner;  // Keeps the memory where it is.
  std::byte* data = nullptr;
  ElementType type;
  std::vector<int64_t> shape;

 private:
  void read_capsule();
  void read_buffer(uint8_t type_code, bool writable);
};

}  // namespace bps

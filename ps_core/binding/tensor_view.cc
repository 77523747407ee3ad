#include "ps_core/binding/tensor_view.h"

#include <algorithm>

#include "ps_core/failure.h"

namespace py = pybind11;

namespace bps {
namespace {

// What a capsule named "dltensor" points to, by the DLPack standard.
struct DLPackTensor {
  std::byte* data;
  int32_t device_type;
  int32_t device_id;
  int32_t dimensions;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;  // In elements. Null means contiguous.
  uint64_t byte_offset;
};

constexpr int32_t kCpu = 1;
constexpr int32_t kPinnedCpu = 3;

void require(bool condition, const char* what) {
  if (!condition) throw Failure(Cause::kUsage, std::string("The tensor must be ") + what + ".");
}

bool is_contiguous(const DLPackTensor& tensor) {
  bool contiguous = true;
  int64_t expected = 1;
  for (int32_t i = tensor.dimensions - 1; i >= 0 && tensor.strides != nullptr; --i) {
    contiguous &= tensor.shape[i] == 1 || tensor.strides[i] == expected;
    expected *= tensor.shape[i];
  }
  return contiguous || expected == 0;
}

}  // namespace

TensorView::TensorView(const py::object& tensor, uint8_t buffer_type_code, bool writable) {
  if (PyCapsule_CheckExact(tensor.ptr())) {
    owner = tensor;
    read_capsule();
  } else {
    owner = py::memoryview(tensor);
    read_buffer(buffer_type_code, writable);
  }
}

void TensorView::read_capsule() {
  const auto* tensor = static_cast<DLPackTensor*>(PyCapsule_GetPointer(owner.ptr(), "dltensor"));
  if (tensor == nullptr) throw py::error_already_set();
  require(tensor->device_type == kCpu || tensor->device_type == kPinnedCpu, "in CPU memory");
  require(tensor->type_lanes == 1 && tensor->type_bits % 8 == 0, "of a type with whole bytes");
  require(is_contiguous(*tensor), "contiguous");
  shape.assign(tensor->shape, tensor->shape + tensor->dimensions);
  require(tensor->data != nullptr || std::count(shape.begin(), shape.end(), 0) != 0,
          "one that has memory");
  if (tensor->data != nullptr) data = tensor->data + tensor->byte_offset;
  type = {tensor->type_code, tensor->type_bits};
}

void TensorView::read_buffer(uint8_t type_code, bool writable) {
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  require(PyBuffer_IsContiguous(&buffer, 'C') != 0, "contiguous");
  require(!writable || buffer.readonly == 0, "writable");
  require(buffer.itemsize <= 16, "of a type with at most 16 bytes");
  data = static_cast<std::byte*>(buffer.buf);
  type = {type_code, static_cast<uint8_t>(buffer.itemsize * 8)};
  shape.assign(buffer.shape, buffer.shape + buffer.ndim);
}

}  // namespace bps

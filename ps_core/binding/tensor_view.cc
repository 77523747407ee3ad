#include "ps_core/binding/tensor_view.h"

#include <third_party/dlpack/dlpack.h>

#include <algorithm>

#include "ps_core/failure.h"

namespace py = pybind11;

namespace bps {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw Failure(Cause::kUsage, std::string("The tensor must be ") + what + ".");
}

// DLPack counts strides in elements, and null strides mean that the tensor is contiguous.
bool is_contiguous(const DLTensor& tensor) {
  bool contiguous = true;
  int64_t expected = 1;
  for (int32_t i = tensor.ndim - 1; i >= 0 && tensor.strides != nullptr; --i) {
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
  const auto* managed =
      static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(owner.ptr(), "dltensor"));
  if (managed == nullptr) throw py::error_already_set();
  const DLTensor& tensor = managed->dl_tensor;
  const DLDeviceType device = tensor.device.device_type;
  require(device == kDLCPU || device == kDLCUDAHost, "in CPU memory");
  require(tensor.dtype.lanes == 1 && tensor.dtype.bits % 8 == 0, "of a type with whole bytes");
  require(is_contiguous(tensor), "contiguous");
  shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  require(tensor.data != nullptr || std::count(shape.begin(), shape.end(), 0) != 0,
          "one that has memory");
  if (tensor.data != nullptr) data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  type = {tensor.dtype.code, tensor.dtype.bits};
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
